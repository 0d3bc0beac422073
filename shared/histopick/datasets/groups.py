"""Find the patient or slide of each tile in its name.

Public collections name them in known ways. Tilers write a slide's name with the tile's place or
number, or put each slide's tiles in a folder. A name that says no more than the class gives none.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from histopick.datasets import public
from histopick.datasets.split_names import SPLIT_SPELLINGS
from histopick.tables.names import words

SLIDE_KEYS = ("slide", "slide_id", "slide_name", "slide_path", "slide_file", "wsi")
_IDENTIFIER = "(id|barcode|bcr|submitter|number|no|name|uuid)*"
_PATIENT = re.compile(
    f"{_IDENTIFIER}(patient|subject|case|participant|donor|animal|mouse)+s?{_IDENTIFIER}s?"
)

_START, _END = r"(?<![a-z\d])", r"(?![a-z\d])"
_PUBLIC = re.compile(
    "|".join(
        [
            rf"tcga[-_.][a-z\d]{{2}}[-_.][a-z\d]{{4}}{_END}",  # the rest is the sample's
            rf"{_START}c3[ln]-\d{{5}}",  # CPTAC
            rf"{_START}gtex-[a-z\d]{{4,5}}{_END}",
            *filter(None, (dataset.patient for dataset in public.DATASETS.values())),
        ]
    )
)
_NUMBERED = re.compile(r"(?<![a-z])(?:patient|subject|donor)[ _-]?\d+")  # as in Camelyon17
# A tile's place or number, where a word marks it as one.
_MARKED = re.compile(
    r"[\[(][^\])]*\d\s*,[^\])]*[\])]|\(\d+\)"
    r"|(?<![a-z\d])r\d+[_-]?c\d+(?![a-z\d])|(?<![a-z])x\d+y\d+(?![a-z\d])"
    r"|(?<![a-z\d])(?:level|tile|patch|crop|block_region|region|roi)(?:[ _-]?\d+)+(?![a-z\d])"
    r"|(?<![a-z])(?:row|col|column|xini|yini|left|top|right|bottom|idx)[ _=-]?\d+(?![a-z\d])"
    r"|(?<![a-z\d])x[ _=-]?\d+[ _,-]+y[ _=-]?\d+(?:[ _,-]+[wh][ _=-]?\d+)*(?![a-z\d])"
    r"|(?<![a-z\d])\d+(?:x[ _-]?|,)\d+y?(?![a-z\d])"
    r"|(?<![a-z\d])y[ _=-]?\d+[ _,-]+x[ _=-]?\d+(?![a-z\d])"
)
# These words, with any number after them, name no slide.
_GENERIC = "|".join(
    [
        *("class", "label", "grade", "gleason", "type", "fold", "split", "batch", "part", "shard"),
        *("chunk", "set", "aug", "rot", "flip", "copy", "mag", "size", "v", "site", "hospital"),
        *("center", "centre", "scanner", "dataset", "level", "zoom", *SPLIT_SPELLINGS),
    ]
)
_NOT_A_SLIDE = re.compile(
    rf"{_START}(?:(?:{_GENERIC})(?:[ _-]?\d{{1,3}})?|\d+(?:x|px)|x\d{{1,3}}|(?:tile|patch|crop|img"
    rf"|image|photo|file|frame|mask)(?:e?s)?|data|original|augmented|tiff?|svs|ndpi|png|jpe?g"
    rf"|g[1-4]|cd\d{{1,3}}|ki-?67|her2|pd-?l?1|p53|p16|at2|gt450){_END}"  # grades, stains, scanners
)
_OF_A_SLIDE = re.compile(r"(?<![a-z])(slide|wsi|case|pat|sample|specimen|biopsy|core|scan)")
_NUMBER_OF_A_SLIDE = re.compile(rf"{_OF_A_SLIDE.pattern}[ _-]+(\d+)")
_SLIDES_FILE = re.compile(r"\.(svs|ndpi|mrxs|scn|czi|tiff?)(?![a-z]).*")
_FIRST_NUMBER = r"^\d+[ _-](?=.*[a-z])"
_CONTAINER = re.compile(r".*\.(tar|zip|parquet|h5|hdf5|gz|tgz|npy)")
_DATE = re.compile(rf"{_START}20\d\d[ _-]?[01]\d[ _-]?[0-3]\d{_END}")
LEAST_FOLDERS = 5  # for them to be taken before the slides that the files' names give
LEAST_SHORT_NAMES = 4  # such as `a1`, for them to be slides and no kinds of tile
USUAL_TILES = 3  # of a slide, at the least. Smaller groups may only be tiles of the same number
LEAST_STRIDE = 16  # pixels between tiles, by which coordinates are told from counts


class _Name(NamedTuple):
    folders: list[str]
    stem: str
    label: str


def patient_column(columns: Iterable[str]) -> str | None:
    """Find one such as `Patient ID` or `bcr_patient_barcode`, but not `patient_age`."""
    return next(
        (c for c in columns if _PATIENT.fullmatch("".join(words(c.rpartition("/")[2])))), None
    )


def public_id(name: str) -> str | None:
    """Find a patient or slide of a public collection, such as TCGA, whose ID no other has."""
    found = _PUBLIC.findall(name.casefold())
    return re.sub("[_.]", "-", found[-1]) if found else None


def known_group(name: str) -> str | None:
    """Find a patient or slide that a name states beyond doubt."""
    return public_id(name) or next(reversed(_NUMBERED.findall(name.casefold())), None)


def groups_in_names(paths: Sequence[str], labels: Sequence[str] | None) -> list[str] | None:
    """Give each item's group, or None if the names show none that holds several items."""
    groups = _groups_in(tuple(paths), tuple(labels or ()))
    return None if groups is None else [*groups]


@lru_cache(maxsize=2)  # a dataset is previewed before it is packed
def _groups_in(paths: tuple[str, ...], labels: tuple[str, ...]) -> list[str] | None:
    known = [known_group(path) for path in paths]
    rest = [number for number, group in enumerate(known) if group is None]
    names = [_parsed(paths[number], labels[number] if labels else "") for number in rest]
    found = None
    for keys, is_sure in _candidates(names):
        if _are_slides(keys, names, is_sure):
            found = keys if not found or len({*keys}) < len({*found}) else found
            if len(keys) >= USUAL_TILES * len({*keys}):
                break
    if found is None and 2 * len(rest) > len(paths):
        return None
    others = dict(zip(rest, found or (), strict=False))
    groups = [known[n] or others.get(n) or path.casefold() for n, path in enumerate(paths)]
    return groups if 1 < len({*groups}) < len(groups) else None


def _parsed(path: str, label: str) -> _Name:
    *folders, file = path.casefold().replace("\\", "/").split("/")
    folders = [f for f in folders if f != label.casefold() and not _CONTAINER.fullmatch(f)]
    stem = "" if "#" in file else file.rpartition(".")[0] or file  # a row of a container has none
    return _Name(folders, _NUMBER_OF_A_SLIDE.sub(r"\1\2", stem), label.casefold())


def _candidates(names: list[_Name]) -> Iterator[tuple[list[str], bool]]:
    """Give the ways in which the names might hold slides, the likeliest first.

    Each comes with whether the names surely are a tiler's, since they hold coordinates.
    """
    if not names:
        return
    in_folders = [_key("/".join(name.folders), name.label) for name in names]
    if len({*in_folders}) >= LEAST_FOLDERS:
        yield in_folders, False
    for stems, is_sure in _without_places([name.stem for name in names], names):
        pairs = [*zip(stems, names, strict=True)]
        # A name with no place or number to take off is the tile's own, though classes may share it.
        if 2 * sum(stem != name.stem for stem, name in pairs) > len(names):
            yield [_key(stem, name.label) for stem, name in pairs], is_sure
    yield in_folders, False


def _without_places(stems: list[str], names: list[_Name]) -> Iterator[tuple[list[str], bool]]:
    def without(pattern: str | re.Pattern[str], texts: list[str]) -> list[str]:
        return [re.sub(pattern, " ", text).strip(" _-.") for text in texts]

    yield without(_SLIDES_FILE, stems), True
    before_a_mark, unmarked = without(f"(?:{_MARKED.pattern}).*", stems), without(_MARKED, stems)
    if before_a_mark != stems:
        for texts in (before_a_mark, without(_FIRST_NUMBER, before_a_mark), unmarked):
            yield texts, True
    up_to_a_number = without(r"(?<=\d)([ _-]+[\d.]*[a-z][a-z\d.]*)+$", unmarked)
    for texts in (unmarked, up_to_a_number):
        # Coordinates: a box; a level and a corner; a corner; or more.
        for numbers in (r"\d+(\1\d+){3}", r"\d(\1\d{3,}){2}", r"\d+\1\d+", r"\d+(\1\d+)+"):
            if (rest := without(rf"([ _-]+){numbers}$", texts)) != texts:
                yield rest, True
    if not _are_bare_places(unmarked, names):
        last = r"[ _-]\d+$"  # a running number
        for number, texts in ((last, unmarked), (_FIRST_NUMBER, unmarked), (last, up_to_a_number)):
            if (rest := without(number, texts)) != texts:
                yield without(_DATE, rest), False


def _key(text: str, label: str) -> str:
    """Take out the words that name the class, a part of the slide, or nothing at all."""
    # Camelyon16 names its slides `tumor_001` and `test_001`.
    if re.fullmatch(rf"(test|{re.escape(label)})[ _-]?\d+", text) and not label.isdecimal():
        return "" if re.fullmatch(r"test[ _-]?\d\d?", text) else text
    text = _NOT_A_SLIDE.sub(" ", text)
    if label and not label.isdecimal():
        text = re.sub(rf"{_START}{re.escape(label)}{_END}", " ", text)
    key = "_".join(re.findall(r"[^\W_]+(?:-[^\W_]+)*", text))
    return re.sub(r"(?<=\d)(_[a-z]+)+$|(?<=\d)_(slide|wsi)\d+$", "", key)


def _are_bare_places(stems: list[str], names: list[_Name]) -> bool:
    """Tell `tile_12_34` from `tumor_001_34` and `8863_34`, whose first number is a slide's."""
    found = [re.fullmatch(r"(?:(.*)[ _-])?(\d+)[ _-](\d+)", stem) for stem in stems]
    pairs = [(match, name) for match, name in zip(found, names, strict=True) if match]
    if 2 * len(pairs) < len(stems) or any(_key(m[1] or "", name.label) for m, name in pairs):
        return False
    shortest = min(len(match[2]) for match, _ in pairs)
    if all(name.label and match[1] == name.label for match, name in pairs):
        return shortest < 2
    return shortest < 3 or all(len(match[2]) == len(match[3]) for match, _ in pairs)


def _are_slides(keys: list[str], names: list[_Name], is_sure: bool) -> bool:
    """Tell whether the keys name slides.

    Slides have several tiles each, and are no coordinates, classes or kinds of tile.
    """
    labels_of = defaultdict(set)
    for key, name in zip(keys, names, strict=True):
        labels_of[key].add(name.label)
    if keys.count("") > len(keys) / 10 or not 1 < len(labels_of) <= len(keys) / 1.5:
        return False
    if sum(map(len, labels_of.values())) == len({name.label for name in names}):
        return False  # each class has one key
    endings = [re.search(r"(?<![a-z\d])\d+$", key) for key in labels_of]
    numbers = sorted({int(ending[0]) for ending in endings if ending})
    if (
        all(endings)
        and len(numbers) > 2
        and gcd(*(n - numbers[0] for n in numbers)) >= LEAST_STRIDE
    ):
        return False
    if all(re.search(r"\d{3}", key) or _OF_A_SLIDE.search(key) for key in labels_of if key):
        return True
    if all(re.search(r"\d", key) for key in labels_of if key):
        return is_sure or len(labels_of) >= LEAST_SHORT_NAMES
    return is_sure and any(len(own) > 1 for own in labels_of.values())
