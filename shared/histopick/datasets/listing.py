"""The items of a dataset as they lie on a user's disk, before any image is opened."""

import hashlib
import heapq
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple, cast

from histopick._utils.arrays import Array
from histopick._utils.files import entries, subfolders, walk
from histopick._utils.text import counted, truncated_list
from histopick.datasets.groups import patient_column
from histopick.datasets.leaks import Separated, joined, separated
from histopick.datasets.measurements import signs_of_a_scale
from histopick.datasets.split_names import SPLIT_SPELLINGS
from histopick.errors import InputError
from histopick.schemas.datasets import (
    FOLD_LETTERS,
    FOR_MEASUREMENTS,
    ColumnRole,
    DatasetKind,
    Index,
    Split,
    StatedColumns,
)
from histopick.tables.names import noun

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")

MOST_FOLDS, MOST_SUGGESTED = 100, 20_000
# As pandas, spreadsheets, TCGA and cBioPortal write it. `None` is often a grade, and so a class.
_UNKNOWN = (
    r"nan|nat|n[/.]?a|n[/.]?d|null|unknown|unk|missing|no data|pending|tbd|discrepancy|unlabell?ed"
    r"|not[ _-]?(available|applicable|reported|evaluated|assessed|performed|done|known|specified"
    r"|tested|determined)"
)
NO_VALUE = re.compile(
    rf"[\[<(]?({_UNKNOWN})(( ?/ ?| or )({_UNKNOWN}))*\.?[\]>)]?|'?--+|[\u2013\u2014]+|\?+|\."
    r"|-99+(\.0+)?|#[a-z0-9/]+[!?]|#n/a|.*[\x00-\x1f].*",
    re.I | re.S,
)
Content = bytes | Array  # of an image's file, or its pixels


class Item(NamedTuple):
    path: str  # POSIX, relative to the listing's root
    label: str | None = None
    split: Split | None = None
    group: str | None = None
    mask: str | None = None  # the file with its nuclei
    row: int | None = None  # its place in a file that holds many,
    part: str | None = None  # its name there,
    size: int = 0  # and its bytes, in a tar file
    site: str | None = None
    attributes: tuple[tuple[str, str], ...] = ()  # the other columns of its row

    @property
    def name(self) -> str:
        if self.part:
            return f"{self.path}/{self.part}"
        return self.path if self.row is None else f"{self.path}#{self.row}"


Reader = Callable[[Item], Content]


@dataclass(frozen=True)
class Listing:
    source: Path  # what the user named
    root: Path
    kind: DatasetKind
    items: Iterable[Item]  # may be read only once: a folder can hold millions
    mpp: float | None = None
    notes: list[str] = field(default_factory=list)  # these two may grow as the items are read
    warnings: list[str] = field(default_factory=list)
    layout: str | None = None
    columns: dict[str, ColumnRole] = field(default_factory=dict)
    reader: Callable[[list[Item]], Reader] | None = None  # for these, if they are not files
    is_labelled: bool = True  # whether labels were looked for
    may_have_class_masks: bool = False  # since its masks' form does not say that they are of nuclei
    class_folders: set[str] = field(default_factory=set)  # if its labels are their names
    stated: StatedColumns = field(default_factory=dict)
    has_a_published_split: bool = False  # which stays as it is
    for_eva: bool = False  # its images are chosen and resized as eva does it

    def as_kind(self, kinds: Collection[DatasetKind]) -> "Listing":
        """Take one of the kinds: labelled images as tiles or bags, and masks as either kind."""
        if self.may_have_class_masks and "masks" in kinds:
            return replace(self, kind="masks")
        other: dict[DatasetKind, DatasetKind] = {"classes": "bags", "bags": "classes"}
        if self.kind not in kinds and other.get(self.kind) in kinds:
            return replace(self, kind=other[self.kind])
        return self

    def sample(self, most: int | None) -> "Sample":
        """Take up to `most` items, in an order in which every prefix is a random sample.

        The order depends on the names alone, so samples of any size share their first shards.
        """
        seen = 0

        def position(item: Item) -> bytes:
            nonlocal seen
            seen += 1
            # macOS decomposes accents.
            path = unicodedata.normalize("NFC", self._as_in_a_folder(item))
            return hashlib.sha256(path.encode(errors="surrogateescape")).digest()

        if most is None:
            items = sorted(self.items, key=position)
        else:
            items = heapq.nsmallest(most, self.items, key=position)
        if not items:
            raise InputError(
                f"{self.source} holds no images. Give a folder of {', '.join(IMAGE_SUFFIXES)} "
                "files, an archive of one, a manifest table, or Parquet or HDF5 files of images."
            )
        listing, items = self, with_one_spelling(items)
        if measured := without_measured_labels(self.source, items, self.columns):
            items, columns, warning = measured
            listing = replace(
                self, kind="tiles", columns=columns, warnings=[*self.warnings, warning]
            )
        return Sample(listing, items, unpacked=seen - len(items))

    def _as_in_a_folder(self, item: Item) -> str:
        """Give a tile's path in plain class folders, so that every container splits alike."""
        if item.label and item.part and item.part.lower().endswith(IMAGE_SUFFIXES):
            own = item.part.rpartition("/")[2]
            return "/".join(filter(None, [item.split, item.label, own]))
        if self.class_folders and not item.split:  # without the folders that wrap the classes
            return item.path[f"/{item.path}".index(f"/{item.label}/") :]
        return item.name


@dataclass(frozen=True)
class Sample:
    listing: Listing
    items: list[Item]
    unpacked: int
    group_regex: str | None = None
    no_groups: bool = False

    @cached_property
    def reader(self) -> Reader | None:
        return self.listing.reader(self.items) if self.listing.reader else None

    @property
    def is_for_benchmarks(self) -> bool:
        listing = self.listing
        return listing.is_labelled and (listing.kind != "tiles" or bool(listing.columns))

    @cached_property
    def separated(self) -> Separated:
        """Return its index, as far as that is known before the pixels are."""
        return self.separate(self.items)

    def separate(self, items: list[Item], fingerprints: list[str] | None = None) -> Separated:
        listing = self.listing
        if not self.is_for_benchmarks:
            return Separated(index_of(items), [])
        if listing.has_a_published_split and not self.group_regex:
            return Separated(index_of(items), [])
        columns = {} if self.group_regex else listing.columns
        name = listing.source.name
        return separated(
            index_of(items, listing.columns), name, columns, fingerprints, no_groups=self.no_groups
        )

    def describe(self) -> str:
        """Say what was understood, so that a misread layout shows before the work."""
        facts = [counted(len(self.items), "image")]
        if classes := sorted({item.label for item in self.items if item.label}):
            facts.append(f"{len(classes)} classes ({truncated_list(classes, 10)})")
        if self.listing.kind == "nuclei":
            facts.append("with nuclei")
        if self.listing.kind == "masks":
            facts.append("with masks of classes")
        if splits := Counter(self.separated.index.splits or ()):
            facts += [f"{splits[split]:,} {split}" for split in sorted(splits)]
        if groups := {*(self.separated.index.groups or ())}:
            facts.append(counted(len(groups), "group"))
        if sites := {item.site for item in self.items if item.site}:
            facts.append(counted(len(sites), "site"))
        return f"{self.listing.source.name}: {', '.join(facts)}."

    def grouped_by(self, pattern: str) -> "Sample | None":
        """Take groups from the paths, or return None if the pattern matches none of them."""
        groups = groups_in([item.name for item in self.items], pattern, self.listing.root)
        groups = keeping_patients_whole(groups, self.items, self.listing.columns)
        items = [item._replace(group=g) for item, g in zip(self.items, groups, strict=False)]
        return replace(self, items=items, group_regex=pattern) if items else None


def groups_in(names: list[str], pattern: str, root: Path) -> list[str]:
    """Return the group of each path below `root`, or no groups if the pattern matches none."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--group-regex is not a regular expression: {error}.") from None
    groups, unmatched = [], []
    for name in names:
        if match := regex.search(name.rpartition("/")[2]) or regex.search(name):
            groups.append(match[1 if regex.groups else 0] or "")
        else:
            unmatched.append(name)
    if groups and unmatched:
        raise InputError(
            f"--group-regex does not match {root / unmatched[0]}, or "
            f"{len(unmatched) - 1:,} more files there. Every file needs a group."
        )
    return groups


def keeping_patients_whole(
    groups: list[str], items: list[Item], columns: dict[str, ColumnRole]
) -> list[str]:
    """Merge those of a pattern's groups that have a patient of the items' table in common."""
    has_patients = patient_column(column for column, role in columns.items() if role == "group")
    return joined(groups, [item.group for item in items]) if groups and has_patients else groups


def index_of(items: list[Item], roles: Mapping[str, ColumnRole] | None = None) -> Index:
    columns = zip(("labels", "splits", "groups"), list(zip(*items, strict=True))[1:], strict=False)
    known: dict[str, object] = {name: [*values] for name, values in columns if None not in values}
    if any(item.site for item in items):
        known["sites"] = [item.site or "" for item in items]
    attributes: dict[str, list[str]] = defaultdict(lambda: [""] * len(items))
    for number, item in enumerate(items):
        for name, value in item.attributes:
            attributes[name][number] = value
    known["attributes"] = dict(attributes)
    roles = roles or {}
    known["roles"] = {c: role for c, role in roles.items() if role in ("time", "event", "target")}
    if "splits" not in known:
        known["folds"] = _folds_in(attributes, roles)
    return Index.checked({"paths": [_encodable(item.name) for item in items], **known})


def fold_columns(roles: Mapping[str, ColumnRole]) -> list[str]:
    """List the columns that the user has named as folds, or else those that are named like them."""
    usual = re.compile(r"(cv_|k_?|test_)?fold(_?\d+|_id)?")
    return [column for column, role in roles.items() if role == "fold"] or [
        column
        for column, role in roles.items()
        if role == "unused" and usual.fullmatch(noun(column))
    ]


def _folds_in(
    columns: Mapping[str, list[str]], roles: Mapping[str, ColumnRole]
) -> list[str] | None:
    """Read a user's folds: a column of train and test for each, or one of the fold that tests."""
    named = [column for column in fold_columns(roles) if column in columns]
    folds: list[list[str]] = []
    for column in named:
        cells = [re.sub(r"(?<=\d)\.0+$", "", cell.casefold()) for cell in columns[column]]
        cells = ["" if NO_VALUE.fullmatch(cell) else cell for cell in cells]
        if not SPLIT_SPELLINGS.keys().isdisjoint(cells):
            if odd := {*cells} - {*SPLIT_SPELLINGS, ""}:
                raise InputError(f"The fold `{column}` has {min(odd)!r}, not train, val or test.")
            folds.append([SPLIT_SPELLINGS.get(cell, "unused") for cell in cells])
        elif len(named) > 1 or not all(cells) or len({*cells}) > MOST_FOLDS:
            raise InputError(
                f"`{column}` gives no folds. Give every row its fold's number in one column, or "
                "give each fold a column of train and test. Or rename it."
            )
        elif len(tested := sorted({*cells})) > 1:
            folds += [["test" if cell == each else "train" for cell in cells] for each in tested]
    return ["".join(map(FOLD_LETTERS.__getitem__, own)) for own in zip(*folds, strict=True)] or None


def nearest_name(typed: str, names: Iterable[str]) -> str:
    """Suggest, in a sentence that begins with a space, the file that may have been meant."""
    by_file = {PurePosixPath(name).name: name for name in islice(names, MOST_SUGGESTED)}
    near = get_close_matches(PurePosixPath(typed).name, by_file, 1, 0.5)
    return f" The nearest name is {by_file[near[0]]}." if near else ""


def images_below(folder: Path, root: Path) -> Iterator[str]:
    prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
    return (prefix + path for path in walk(folder) if path.lower().endswith(IMAGE_SUFFIXES))


def child(folder: Path, *names: str) -> Path | None:
    """Return the entry with one of these lower-case names, in any letter case."""
    return next((path for path in entries(folder) if path.name.lower() in names), None)


def unwrapped(folder: Path) -> Path:
    """Step through the doubled top folders that unpacking an archive leaves."""
    for _ in range(8):
        folders = subfolders(folder)
        tables = [path for path in entries(folder) if path.suffix.lower() in (".csv", ".xlsx")]
        if len(folders) != 1 or (tables and not subfolders(folders[0])):
            break
        folder = folders[0]
    return folder


def spellings(labels: Iterable[str]) -> dict[str, str]:
    """Choose one spelling for each label, since `Tumour`, `TUMOUR` and `tumour.` are one class."""
    spelling: dict[str, str] = {}
    chosen = {}
    for label in sorted(set(labels), key=lambda label: (len(label.strip()), label)):
        tidy = " ".join(unicodedata.normalize("NFC", _encodable(label)).split())
        chosen[label] = spelling.setdefault(_bare(tidy) or tidy, tidy)
    return chosen


def _bare(label: str) -> str:
    """Drop what a typist or a program adds to a word. Signs stay, as in `ER+` and `ER-`."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    plain = "".join(c for c in plain if unicodedata.category(c) != "Cf")
    plain = re.sub(r"[\u2010-\u2015\u2212]", "-", plain)
    return re.sub(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", " ", plain).rstrip(" .,;:").strip("'\" ")


def with_one_spelling(items: list[Item]) -> list[Item]:
    labels = spellings(item.label for item in items if item.label is not None)
    # These two are classes only beside their opposites.
    gaps = {"-"} if "+" not in labels else set()
    gaps |= {"-1"} if "0" in labels and all(x.isdecimal() for x in {*labels} - {"-1"}) else set()
    if gaps := {label for label in labels if label in gaps or NO_VALUE.fullmatch(label)}:
        unknown = next(item for item in items if item.label in gaps)
        raise InputError(
            f"{unknown.name} has no label, only {unknown.label!r}. Fill it in or remove it. If "
            "that is a class, rename it."
        )
    sites = spellings(item.site for item in items if item.site)
    return [
        item._replace(label=labels.get(cast(str, item.label)), site=sites.get(item.site or ""))
        for item in items
    ]


def without_measured_labels(
    source: Path, items: list[Item], columns: dict[str, ColumnRole]
) -> tuple[list[Item], dict[str, ColumnRole], str] | None:
    """Make labels that are surely a measurement into an ordinary column, with a warning."""
    name = next((column for column, role in columns.items() if role == "label"), None)
    if not name or signs_of_a_scale({item.label or "" for item in items}) < 2:
        return None
    items = [
        i._replace(label=None, attributes=(*i.attributes, (name, i.label or ""))) for i in items
    ]
    warning = (
        f"{source.name}: its `{name}` is on a scale of numbers, so it has no classes. "
        f"{FOR_MEASUREMENTS}"
    )
    return items, columns | {name: "unused"}, warning


def _encodable(name: str) -> str:
    return name.encode(errors="replace").decode()
