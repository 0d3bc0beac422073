"""These are the folders that benchmarks read and write."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

KATHER = "Kather_texture_2016_image_tiles_5000"


def kept_folder() -> Path:
    """Return the folder for figures, and for slow work that is the same every time."""
    (folder := Path(".bench")).mkdir(exist_ok=True)
    return folder.absolute()


def real_data() -> Path:
    return Path(os.environ.get("HISTOPICK_TEST_DATA") or "../shared/data")


@contextmanager
def scratch_home() -> Iterator[Path]:
    """Point this process at an empty embedded home that uses no GPU, and yield its parent."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("HISTOPICK_URL", None)
        os.environ |= {"HISTOPICK_HOME": f"{folder}/home", "HISTOPICK_DEFAULT_POOL": "cpu"}
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        yield Path(folder)
