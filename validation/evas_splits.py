"""Our splits and labels beside those of eva's own dataset classes, on full-size stand-ins.

Its argument is the Python that has kaiko-eva.
"""

import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import h5py
import numpy as np
from PIL import Image

from histopick.datasets import public
from histopick.datasets.layouts import read_dataset
from tools.targets import report

# Prints each item's file, split and class. Its `validate` holds the counts to the real ones.
LISTING = """
import h5py, json, sys
from eva.vision.data import datasets
found = {}
for split in sys.argv[3:]:
    data = getattr(datasets, sys.argv[1])(root=sys.argv[2], split=split)
    data.configure(), data.validate()
    is_hdf5 = sys.argv[1] == "PatchCamelyon"
    labels = map(data.load_target, range(len(data)))
    if is_hdf5:  # which it would open anew for each item
        labels = h5py.File(data._h5_file("y"))["y"][:].ravel()
    for n, label in enumerate(labels):
        name = int(label) if is_hdf5 else data.classes[int(label)]
        found[data.filename(n).rpartition("/")[2]] = [split, str(name)]
print(json.dumps(found))
"""
# eva's name for each, and what it calls each of our splits.
CLASSES = {
    "bach": ("BACH", {"train": "train", "test": "val"}),
    "breakhis": ("BreaKHis", {"train": "train", "test": "val"}),
    "crc": ("CRC", {"train": "train", "test": "val"}),
    "gleason_arvaniti": ("GleasonArvaniti", {"train": "train", "val": "val", "test": "test"}),
    "mhist": ("MHIST", {"train": "train", "test": "test"}),
    "patch_camelyon": ("PatchCamelyon", {"train": "train", "val": "val", "test": "test"}),
}
TESTED_PATIENTS = (
    "18842D 19979 15275 15792 16875 3909 5287 16716 2773 5695 16184CD 23060CD 21998CD 21998EF"
)


def image_paths() -> Iterator[str]:
    prefixes = {"Benign": "b", "InSitu": "is", "Invasive": "iv", "Normal": "n"}
    for (name, prefix), n in product(prefixes.items(), range(1, 101)):
        yield f"bach/ICIAR2018_BACH_Challenge/Photos/{name}/{prefix}{n:03}.tif"

    tested, trained = TESTED_PATIENTS.split(), ["3411F", "16184", "21998AB", "23060AB", "2523"]
    patients = [tested[n % 14] for n in range(339)] + [trained[n % 5] for n in range(1132)]
    for (n, patient), power in product(enumerate(patients), (40, 100)):
        for kind in (("B_TA", "M_MC", "B_F", "M_DC")[n % 4], "M_LC"):
            case = f"SOB_{kind}-14-{patient}"
            yield f"breakhis/BreaKHis_v1/{kind}/{case}/{power}X/{case}-{power}-{n:03}.png"

    tissues = ["ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"]
    for folder, count in {"NCT-CRC-HE-100K": 100_000, "CRC-VAL-HE-7K": 7_180}.items():
        for n in range(count):
            yield f"crc/{folder}/{tissues[n % 9]}/{tissues[n % 9]}-{folder[:3]}{n}.tif"

    arrays = {"ZT111": 5000, "ZT199": 5000, "ZT204": 5303, "ZT76": 2482, "ZT80": 4967}
    for array, count in arrays.items():
        graders = ["test_patches_750/patho_1", "test_patches_750/patho_2"]
        for second, folder in enumerate(
            graders if array == "ZT80" else ["train_validation_patches_750"]
        ):
            for n in range(count):
                spot = f"{array}_4_A_1_{n // 25}"
                name = f"{spot}_patch_{n}_class_{(n + second) % 4}.jpg"
                yield f"gleason_arvaniti/{folder}/{spot}/{name}"


def write_stand_ins(data: Path) -> None:
    codes = ["".join(letters) for letters in islice(product(ascii_lowercase, repeat=3), 3152)]
    Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "PNG")
    for path in (*image_paths(), *(f"mhist/images/MHIST_{code}.png" for code in codes)):
        (data / path).parent.mkdir(parents=True, exist_ok=True)
        (data / path).write_bytes(image.getvalue())
    rows = ["Image Name,Majority Vote Label,Partition"]
    for n, code in enumerate(codes):
        split = "test" if n * 7 % 3152 < 977 else "train"
        rows.append(f"MHIST_{code}.png,{'HP' if n % 3 else 'SSA'},{split}")
    (data / "mhist/annotations.csv").write_text("\n".join(rows))
    (data / "patch_camelyon").mkdir()
    for split, count in {"train": 262_144, "valid": 32_768, "test": 32_768}.items():
        labels = np.random.default_rng(count).integers(2, size=(count, 1, 1, 1), dtype=np.uint8)
        for key, values in {"x": np.zeros((count, 2, 2, 3), np.uint8), "y": labels}.items():
            with h5py.File(
                data / f"patch_camelyon/camelyonpatch_level_2_split_{split}_{key}.h5", "w"
            ) as file:
                file[key] = values


def differences(python: str, folder: Path) -> int:
    name, splits = CLASSES[folder.name]
    listed = subprocess.check_output([python, "-c", LISTING, name, folder, *splits.values()])
    theirs, ours = json.loads(listed.splitlines()[-1]), {}
    for item in read_dataset(folder, for_eva=True).items:
        is_a_row = item.row is not None
        row = f"camelyonpatch_level_2_split_{item.split}_x_{item.row}"
        ours[row if is_a_row else Path(item.path).name] = [splits[item.split], item.label]
    assert len(theirs) == sum(public.DATASETS[folder.name].counts.values())
    return sum(ours.get(key) != theirs.get(key) for key in ours.keys() | theirs.keys())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data:
        write_stand_ins(Path(data))
        for each in CLASSES:
            report(
                f"Items of {each} that differ",
                [differences(sys.argv[1], Path(data, each))],
                "",
                at_most=0,
            )
