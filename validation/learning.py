"""Whether DINO learns on real tiles: a tiny encoder's F1 by epoch, from its initial weights on.

Its argument is a folder of classes, such as the Kather tiles.
"""

import sys

import histopick
from histopick.client.datasets import training_tiles
from histopick.schemas.training import TrainingRequest, TrainSettings
from histopick.training.learner import Learner
from histopick_cli.commands.demo import TRAINING
from histopick_cli.direct_training import train_here
from tools.folders import scratch_home
from tools.targets import report

# The demo's, with the paper's colour jitter.
FOR_REAL_TILES = {
    "teacher_temperature": 0.04,
    "final_teacher_temperature": 0.04,
    "crops": TRAINING["crops"] | {"brightness": 0.4, "contrast": 0.4, "hue": 0.1},
}


def trained(client: histopick.Client, tiles: str, **changes: object) -> tuple:
    settings = TrainSettings.checked(TRAINING | FOR_REAL_TILES | changes)
    run = client.run(f"seed-{settings.seed}")
    dataset = training_tiles(client.api, tiles, skip_corrupt=False)
    request = TrainingRequest(tiles=dataset.name, settings=settings, queue=False)
    client.api.start_training(run.id, request)
    train_here(client.api, run.name)
    return run, settings


if __name__ == "__main__":  # the loader's process imports this module
    with scratch_home() as folder, histopick.Client() as client:
        gains = []
        for seed in range(3):
            run, settings = trained(client, sys.argv[1], seed=seed, epochs=12, save_every=3)
            Learner(settings, 1).checkpoint().save(folder / "initial.safetensors")
            run.log_checkpoint(folder / "initial.safetensors", epoch=0)
            run.set_suite(benchmarks={"tiles": sys.argv[1]})
            run.wait()
            table = run.metrics()
            for name in ("epoch", "loss", "tiles_f1"):
                print(f"    {name:9}", *(f"{value or 0:7.3f}" for value in table[name]))
            gains.append(table["tiles_f1"][-1] - table["tiles_f1"][0])
        report("F1 gained by training", gains, "", at_least=0.01)
