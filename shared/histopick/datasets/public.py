"""The public datasets that histopick knows by name.

The splits of BACH, BreakHis and Gleason are those of kaiko-ai/eva. A checksum is stated only if
eva checks it, or several independent loaders agree on it.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from histopick.errors import InputError
from histopick.schemas.datasets import Split

ZENODO = "https://zenodo.org/records/{}/files/"


class File(NamedTuple):
    name: str
    size: int  # in bytes, roughly
    md5: str | None = None  # of a bare .gz file, that of its content


class Named(NamedTuple):
    """What an image's name says."""

    label: str
    split: Split
    group: str | None = None


@dataclass(frozen=True, kw_only=True)
class PublicDataset:
    name: str
    title: str
    citation: str
    licence: str
    source: str  # the folder of its `files` or, if it has none, where to ask for it
    files: tuple[File, ...] = ()
    contents: str = ""  # what its folder must hold, if that is filled by hand
    mpp: float | None
    side: int  # the shorter one of its images, in pixels
    counts: Mapping[Split | None, int] = field(default_factory=dict)
    classes: tuple[str, ...] = ()  # of those on eva's leaderboard
    paths: str  # a pattern that each image's path has
    patient: str | None = None  # a pattern that finds the patient or slide in a name
    named: Callable[[str], Named | None] | None = None  # if its paths give labels and splits
    keeps_its_split: bool = False  # as it was published, wherever its files are met

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def miscount(self, found: Mapping[Split | None, int]) -> str | None:
        """Say how some counts of images by split differ from its own, if they do."""
        ours, theirs = (
            " + ".join(f"{each[split]:,}" for split in (None, *get_args(Split)) if split in each)
            for each in (found, self.counts)
        )
        return (
            None if found == self.counts else f"has {ours or 0} images, and {self.title} {theirs}"
        )

    def has(self, path: str) -> bool:
        return bool(re.search(self.paths, path, re.I))


def of_bach(path: str) -> Named | None:
    classes = {"b": "Benign", "is": "InSitu", "iv": "Invasive", "n": "Normal"}
    if not (match := re.search(BACH.paths, path, re.I)):
        return None
    row = 100 * [*classes].index(match[2].lower()) + int(match[3]) - 1  # of the sorted images
    tested = ((41, 58), (60, 89), (139, 168), (240, 257), (260, 272), (345, 367))
    is_tested = any(first <= row <= last for first, last in tested)
    return Named(classes[match[2].lower()], "test" if is_tested else "train")


def _of_breakhis(path: str) -> Named | None:
    """Take the four largest subtypes, at 40×."""
    tested = (
        *("2773", "3909", "5287", "5695", "15275", "15792", "16184CD", "16716", "16875"),
        *("18842D", "19979", "21998CD", "21998EF", "23060CD"),
    )
    if not (match := re.search(r"SOB_[BM]_(TA|MC|F|DC)-\d\d-(\w+)-40-\d+\.png$", path)):
        return None
    return Named(match[1], "test" if match[2] in tested else "train", match[2].casefold())


def _of_gleason(path: str) -> Named | None:
    """Split by microarray. Two pathologists graded the test one, and the first counts."""
    if not (match := re.search(GLEASON.paths, path)) or "patho_2/" in path:
        return None
    is_tested = match[2] == "ZT80" or "test_patches" in path
    split: Split = "val" if match[2] == "ZT76" else "test" if is_tested else "train"
    label = GLEASON.classes[int(match[3])]
    return Named(label, split, match[1].casefold())


CRC = PublicDataset(
    name="crc",
    title="NCT-CRC-HE-100K and CRC-VAL-HE-7K",
    citation="Kather, Halama and Marx, 2018. doi:10.5281/zenodo.1214456",
    licence="CC BY 4.0",
    source=ZENODO.format(1214456),
    files=(
        File("NCT-CRC-HE-100K.zip", 11_690_284_003, "6fd702d11df6292bc054397ae038a464"),
        File("CRC-VAL-HE-7K.zip", 800_276_929, "2fd1651b4f94ebd818ebf90ad2b6ce06"),
    ),
    mpp=0.5,
    side=224,
    counts={"train": 100_000, "test": 7_180},
    classes=("ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"),
    paths=r"nct[-_]crc[-_]he|crc[-_]val[-_]he",
    keeps_its_split=True,
)
BACH = PublicDataset(
    name="bach",
    title="BACH",
    citation="Aresta, Araújo, Kwok et al., 2019. doi:10.5281/zenodo.3632035",
    licence="CC BY-NC-ND 4.0",
    source=ZENODO.format(3632035),
    files=(
        File("ICIAR2018_BACH_Challenge.zip", 10_419_148_291, "8ae1801334aa943c44627c1eef3631b2"),
    ),
    mpp=0.42,
    side=1536,
    counts={"train": 268, "test": 132},
    classes=("Benign", "InSitu", "Invasive", "Normal"),
    paths=r"(^|/)(b|is|iv|n)(\d{3})\.tiff?$",
    named=of_bach,
)
MHIST = PublicDataset(
    name="mhist",
    title="MHIST",
    citation="Wei, Suriawinata, Ren et al., 2021. arXiv:2101.12355",
    licence="its authors' research agreement; it may not be redistributed",
    source="https://bmirds.github.io/MHIST/",
    contents="images/ and annotations.csv",
    mpp=2.0,
    side=224,
    counts={"train": 2_175, "test": 977},
    classes=("HP", "SSA"),
    paths=r"(^|/)mhist_[a-z]{3}\.",
    keeps_its_split=True,
)
PATCH_CAMELYON = PublicDataset(
    name="patch_camelyon",
    title="PatchCamelyon",
    citation="Veeling, Linmans, Winkens, Cohen and Welling, 2018. arXiv:1806.03962",
    licence="CC0 1.0",
    source=ZENODO.format(2546921),
    files=tuple(
        File(f"camelyonpatch_level_2_split_{part}.h5.gz", size, md5)
        for part, size, md5 in (
            ("train_x", 6_400_000_000, "01844da899645b4d6f84946d417ba453"),
            ("train_y", 21_000, "0781386bf6c2fb62d58ff18891466aca"),
            ("valid_x", 800_000_000, "81cf9680f1724c40673f10dc88e909b1"),
            ("valid_y", 3_000, "94d8aacc249253159ce2a2e78a86e658"),
            ("test_x", 800_000_000, "2614b2e6717d6356be141d9d6dbfcb7e"),
            ("test_y", 3_000, "11ed647efe9fe457a4eb45df1dba19ba"),
        )
    ),
    mpp=0.972,
    side=96,
    counts={"train": 262_144, "val": 32_768, "test": 32_768},
    classes=("0", "1"),
    paths="camelyonpatch",
    keeps_its_split=True,
)
BREAKHIS = PublicDataset(
    name="breakhis",
    title="BreakHis",
    citation="Spanhol, Oliveira, Petitjean and Heutte, 2016. doi:10.1109/TBME.2015.2496264",
    licence="CC BY 4.0",
    source="http://www.inf.ufpr.br/vri/databases/",
    files=(File("BreaKHis_v1.tar.gz", 4_300_000_000),),
    mpp=None,
    side=456,
    counts={"train": 1_132, "test": 339},
    classes=("DC", "F", "MC", "TA"),
    paths=r"(^|/)SOB_[BM]_\w+-\d\d-",
    patient=r"(?<=-)\d\d-\d{3,5}(?=[a-z]*-(?:40|100|200|400)-\d{3}\.)",
    named=_of_breakhis,
)
GLEASON = PublicDataset(
    name="gleason_arvaniti",
    title="Arvaniti's Gleason patches",
    citation="Arvaniti, Fricker, Moret et al., 2018. doi:10.1038/s41598-018-30535-1",
    licence="CC0 1.0",
    source="https://doi.org/10.7910/DVN/OCYCMP",
    contents="train_validation_patches_750/ and test_patches_750/, cut by its authors' script",
    mpp=0.23,
    side=750,
    counts={"train": 15_303, "val": 2_482, "test": 4_967},
    classes=("benign", "gleason_3", "gleason_4", "gleason_5"),
    paths=r"(?:^|/)((ZT\d+)_[^/]*?)(?:_patch_\d+)?_(?:class_)?([0-3])\.jpg$",
    named=_of_gleason,
)
KATHER = PublicDataset(
    name="kather",
    title="Kather's colorectal textures",
    citation="Kather, Weis, Bianconi et al., 2016. doi:10.5281/zenodo.53169",
    licence="CC BY 4.0",
    source=ZENODO.format(53169),
    files=(
        File(
            "Kather_texture_2016_image_tiles_5000.zip",
            258_098_431,
            "0ddbebfc56344752028fda72602aaade",
        ),
    ),
    mpp=0.495,
    side=150,
    counts={None: 5_000},
    paths="crc-prim-he-",
    patient=r"crc-prim-he-\d+",
)
PANNUKE = PublicDataset(
    name="pannuke",
    title="PanNuke",
    citation="Gamper, Koohbanani, Benes et al., 2020. arXiv:2003.10778",
    licence="CC BY-NC-SA 4.0",
    source="https://warwick.ac.uk/fac/cross_fac/tia/data/pannuke",
    contents="its three folds, unpacked",
    mpp=0.25,
    side=256,
    counts={"train": 5_179, "test": 2_722},
    paths=r"images\.npy#",
    keeps_its_split=True,
)
MONUSEG = PublicDataset(
    name="monuseg",
    title="MoNuSeg",
    citation="Kumar, Verma, Sharma et al., 2017. doi:10.1109/TMI.2017.2677499",
    licence="CC BY-NC-SA 4.0",
    source="https://monuseg.grand-challenge.org/Data/",
    contents="MoNuSeg 2018 Training Data/ and MoNuSegTestData/",
    mpp=0.25,
    side=1000,
    counts={"train": 37, "test": 14},
    paths="monuseg",
    keeps_its_split=True,
)
CONSEP = PublicDataset(
    name="consep",
    title="CoNSeP",
    citation="Graham, Vu, Raza et al., 2019. arXiv:1812.06499",
    licence="its publisher's terms",
    source="https://warwick.ac.uk/fac/cross_fac/tia/data/",
    contents="Train/ and Test/, each with Images/ and Labels/",
    mpp=0.25,
    side=1000,
    counts={"train": 27, "test": 14},
    paths=r"consep|^(train|test)/images/(train|test)_\d+\.png",
    keeps_its_split=True,
)
DATASETS = {
    each.name: each
    for each in (
        CRC,
        BACH,
        MHIST,
        PATCH_CAMELYON,
        BREAKHIS,
        GLEASON,
        KATHER,
        PANNUKE,
        MONUSEG,
        CONSEP,
    )
}
_SHORT = {
    "pcam": PATCH_CAMELYON,
    "patchcamelyon": PATCH_CAMELYON,
    "gleason": GLEASON,
    "kather2016": KATHER,
}


def find(name: str) -> PublicDataset | None:
    name = name.strip().lower().replace("-", "_")
    return DATASETS.get(name) or _SHORT.get(name.replace("_", ""))


def named(name: str) -> PublicDataset:
    if not (found := find(name)):
        raise InputError(f"{name!r} is no public dataset. Those known are {', '.join(DATASETS)}.")
    return found
