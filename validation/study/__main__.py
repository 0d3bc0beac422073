import os
from pathlib import Path

from tools.folders import kept_folder
from validation.study import analysis, encoders, training

if __name__ == "__main__":
    (folder := kept_folder() / "study").mkdir(exist_ok=True)
    os.environ.pop("HISTOPICK_URL", None)
    os.environ["HISTOPICK_HOME"] = str(folder / "home")

    training_tiles, test_tiles = training.tile_tables(folder)
    training.train(training_tiles, test_tiles)
    compared = encoders.encoders(folder)
    for name, encoder in compared.items():
        encoders.score(name, encoder, training_tiles)
    analysis.answer([*compared], Path(__file__).parents[2] / "examples/study")
