"""The items of a dataset as they lie on a user's disk, before any image is opened."""

import hashlib
import heapq
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

from histopick._utils.arrays import Array
from histopick._utils.files import entries, subfolders, walk
from histopick._utils.text import counted, truncated_list
from histopick.datasets.groups import patient_column
from histopick.datasets.leaks import Separated, joined, separated
from histopick.datasets.measurements import signs_of_a_scale
from histopick.errors import InputError
from histopick.schemas.datasets import FOR_MEASUREMENTS, ColumnRole, DatasetKind, Index, Split

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")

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

        The order depends on the paths alone, so samples of any size share their first shards.
        """
        seen = 0

        def position(item: Item) -> bytes:
            nonlocal seen
            seen += 1
            path = unicodedata.normalize("NFC", item.name)  # macOS decomposes accents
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
        columns = {} if self.group_regex else listing.columns
        name = listing.source.name
        return separated(index_of(items), name, columns, fingerprints, no_groups=self.no_groups)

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


def index_of(items: list[Item]) -> Index:
    columns = zip(("labels", "splits", "groups"), list(zip(*items, strict=True))[1:], strict=False)
    known: dict[str, object] = {name: [*values] for name, values in columns if None not in values}
    if any(item.site for item in items):
        known["sites"] = [item.site or "" for item in items]
    attributes: dict[str, list[str]] = defaultdict(lambda: [""] * len(items))
    for number, item in enumerate(items):
        for name, value in item.attributes:
            attributes[name][number] = value
    known["attributes"] = dict(attributes)
    return Index.checked({"paths": [_encodable(item.name) for item in items], **known})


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
    """Choose one spelling for each label, since `Tumour` and `TUMOUR` are one class."""
    spelling: dict[str, str] = {}
    chosen = {}
    for label in sorted(set(labels)):
        tidy = " ".join(unicodedata.normalize("NFC", _encodable(label)).split())
        chosen[label] = spelling.setdefault(tidy.casefold(), tidy)
    return chosen


def with_one_spelling(items: list[Item]) -> list[Item]:
    labels = spellings(item.label for item in items if item.label is not None)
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
