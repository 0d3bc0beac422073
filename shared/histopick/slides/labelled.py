"""Slides with a label each, from a table, or with outlines of labelled regions."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from histopick._utils.files import digest_of, entries, fingerprint, is_file, walk
from histopick._utils.text import truncated_list
from histopick.datasets.columns import (
    FIRST_ROW_COUNTS,
    PATH_KEYS,
    Columns,
    filled_cell,
)
from histopick.datasets.coordinates import coordinate_files, read_coordinates
from histopick.datasets.groups import SLIDE_KEYS, patient_column
from histopick.datasets.layouts import images_and_masks, monuseg, pannuke, parquet
from histopick.datasets.layouts.contents import HDF5_SUFFIXES, TABLE_SUFFIXES, Contents
from histopick.datasets.listing import (
    IMAGE_SUFFIXES,
    Item,
    groups_in,
    keeping_patients_whole,
    spellings,
    with_one_spelling,
    without_measured_labels,
)
from histopick.datasets.slide_files import SLIDE_SUFFIXES, find_slides
from histopick.errors import InputError
from histopick.schemas.datasets import ColumnRole, Origin
from histopick.schemas.slides import Coordinates, Regions
from histopick.slides import regions
from histopick.tables import names
from histopick.tables.records import Header, Records, read_records

CLAM_LOG = "process_list_autogen.csv"

_HEADER = Header(
    "a path or slide column", lambda keys: not keys.isdisjoint(SLIDE_KEYS + PATH_KEYS), 1
)


@dataclass(frozen=True)
class LabelledSlide:
    path: Path
    item: Item  # its name, and what its row says; the group is its patient
    regions: Regions | None = None
    coordinates: Coordinates | None = None

    def state(self) -> list[object]:
        drawn = (each and each.model_dump() for each in (self.regions, self.coordinates))
        return [self.item, fingerprint(self.path), *drawn]


@dataclass(frozen=True)
class SlideSet:
    source: Path
    slides: dict[str, LabelledSlide]
    notes: list[str] = field(default_factory=list)
    columns: dict[str, ColumnRole] = field(default_factory=dict)
    group_regex: str | None = None

    @property
    def has_outlines(self) -> bool:
        return any(slide.regions for slide in self.slides.values())

    def grouped_by(self, pattern: str) -> "SlideSet | None":
        """Take patients from the slides' paths, or return None if the pattern matches none."""
        root = self.source if self.source.is_dir() else self.source.parent
        items = [slide.item for slide in self.slides.values()]
        groups = keeping_patients_whole(
            groups_in([*self.slides], pattern, root), items, self.columns
        )
        patients = zip(self.slides.items(), groups, strict=False)
        slides = {n: replace(s, item=s.item._replace(group=who)) for (n, s), who in patients}
        notes = [*self.notes, f"{self.source.name}: --group-regex gives the patients."]
        return replace(self, slides=slides, notes=notes, group_regex=pattern) if slides else None

    def origin(self) -> Origin:
        state = [slide.state() for slide in self.slides.values()]
        path, regex = str(self.source.absolute()), self.group_regex
        return Origin(path=path, read_as="slides", group_regex=regex, state=digest_of(state))


def read_slide_set(source: Path, method: str | None) -> SlideSet | None:
    """Read labelled slides, or return None for what is a dataset of images."""
    if not source.is_dir():
        is_table = source.exists() and source.suffix.lower() in (*TABLE_SUFFIXES, ".txt", ".json")
        return _from_table(source, method) if is_table and not _holds_images(source) else None
    tables = [p for p in entries(source) if p.suffix.lower() in TABLE_SUFFIXES]
    tables = [table for table in tables if table.name != CLAM_LOG]
    if len(tables) == 1 and (method == "slide" or any(map(_is_only_a_slide, walk(source)))):
        return _from_table(tables[0], method)
    if method == "slide":
        raise InputError(f"{source}: give the table with the columns slide and label.")
    has_nuclei = any(layout.read(source) for layout in (pannuke, monuseg, images_and_masks))
    return None if has_nuclei else _outlined(source)


def _holds_images(table: Path) -> bool:
    return parquet.read(Contents.of(table), labelled=False) is not None


def _is_only_a_slide(name: str) -> bool:
    return name.lower().endswith(SLIDE_SUFFIXES) and not name.lower().endswith(IMAGE_SUFFIXES)


def _from_table(table: Path, method: str | None) -> SlideSet | None:
    records = read_records(table, _HEADER)
    files = records.find(*PATH_KEYS)
    names_slides = any(_is_only_a_slide(row.get(files or "", "")) for _, row in records.rows)
    if files and method != "slide" and not names_slides:
        return None  # a manifest of tiles
    if (column := files or records.find(*SLIDE_KEYS)) is None:
        raise InputError(f"{table} has no path or slide column.")
    columns, finder = _columns_of(records, column), _Finder(table.parent)
    columns = columns.fitting([row for _, row in records.rows], records.warnings, table.name)
    items = {
        place: columns.described(Item(filled_cell(row, column, place)), row, place)
        for line, row in records.rows
        for place in [records.place(line)]
    }
    tidy, roles, notes = with_one_spelling([*items.values()]), columns.roles, [*records.warnings]
    if measured := without_measured_labels(table, tidy, roles):
        tidy, roles, _ = measured
    slides, missing = dict[str, LabelledSlide](), []
    for place, item in zip(items, tidy, strict=True):
        if (found := finder.find(item.path, place)) is None:
            missing.append(item.path)
            continue
        slide = LabelledSlide(found[1], item._replace(path=found[0]))
        if slides.setdefault(found[0], slide).item[:4] != slide.item[:4]:
            raise InputError(
                f"{place}: {item.path} is listed above with another label, split or patient. "
                "Keep one of the rows."
            )
        if slides[found[0]] != slide:
            notes.append(f"{table.name}: {FIRST_ROW_COUNTS}")
    if missing or not slides:
        raise InputError(
            f"{table}: no slide file for {truncated_list(missing, 10) or 'it'} below "
            f"{table.parent}. Give each one's path, or remove its row."
        )
    if unlisted := [name for name in finder.slides if name not in slides]:
        notes.append(
            f"{table} does not list {truncated_list(unlisted, 10)}, so these are not used."
        )
    slides = _with_coordinates(dict(sorted(slides.items())), table.parent, notes)
    return SlideSet(table, slides, [*dict.fromkeys(notes)], roles)


def _columns_of(records: Records, slide: str) -> Columns:
    """Find the columns' roles.

    A slide is no group here, and the one column left over is the label.
    """
    others = [c for c in records.columns if names.key(c) not in SLIDE_KEYS + PATH_KEYS]
    given: dict[ColumnRole, str | None] = {"image": slide, "group": patient_column(others)}
    if (columns := Columns.among(records.columns, given))["label"]:
        return columns
    if len(left := [c for c in others if c not in (given["group"], columns["split"])]) != 1:
        return columns
    return Columns.among(records.columns, given | {"label": left[0]})


def _with_coordinates(
    slides: dict[str, LabelledSlide], folder: Path, notes: list[str]
) -> dict[str, LabelledSlide]:
    files = coordinate_files(slides, (n for n in walk(folder) if n.lower().endswith(HDF5_SUFFIXES)))
    try:
        found = {name: read_coordinates([folder / f for f in own]) for name, own in files.items()}
    except InputError as error:
        notes.append(f"The slides are tiled anew, and no .h5 file is used: {error}")
        return slides
    if not any(found.values()):
        return slides
    if bare := [name for name in slides if not found.get(name)]:
        raise InputError(
            f"{truncated_list(bare, 10)}: no .h5 file below {folder} has their coordinates, as the "
            "other slides' have. Add them, or remove those rows."
        )
    notes.append(f"{folder.name}: its tiles are those that its .h5 files list, whatever the view.")
    return {name: replace(slide, coordinates=found[name]) for name, slide in slides.items()}


class _Finder:
    """A table names a slide by its path, its file's name, or that without the extension."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._named = folder, defaultdict(set)
        self.slides = find_slides([folder], may_be_none=True)
        for name in self.slides:
            for key in (name, Path(name).name, Path(name).stem):
                self._named[key.casefold()].add(name)

    def find(self, typed: str, place: str) -> tuple[str, Path] | None:
        typed = Path(typed.replace("\\", "/")).as_posix()
        if len(found := sorted(self._named[typed.casefold()])) > 1:
            raise InputError(f"{place}: {typed} could be {truncated_list(found)}. Give its path.")
        if found:
            return found[0], self.slides[found[0]]
        if not is_file(path := (self._folder / typed).resolve()):
            return None
        below = (name for name, own in self.slides.items() if own == path)
        return next(below, path.relative_to(path.anchor).as_posix()), path


def _outlined(source: Path) -> SlideSet | None:
    outlines = [name for name in sorted(walk(source)) if name.lower().endswith(regions.SUFFIXES)]
    outlines = [name for name in outlines if "contours_geojson/" not in name]  # TRIDENT's tissue
    slides = find_slides([source], may_be_none=True) if outlines else {}
    by_stem = {Path(key).stem.casefold(): name for name in slides for key in (name, f"{name}.x")}
    paired = {by_stem.get(Path(name).stem.casefold()): name for name in outlines}
    if not paired.keys() - {None}:
        return None
    if None in paired or len(paired) < len(outlines):
        stray = paired.get(None) or next(name for name in outlines if name not in paired.values())
        raise InputError(f"{source / stray} has no slide of its own name. Rename or remove it.")
    read = {name: regions.read_regions(source / paired[name]) for name in slides if name in paired}
    spelt = spellings(region.label for found, _ in read.values() for region in found.regions)
    notes = [f"{paired[name]}: {n} regions have no class." for name, (_, n) in read.items() if n]
    if bare := [name for name in slides if name not in paired]:
        notes.append(
            f"{truncated_list(bare, 10)}: these slides have no outlines, and are not used."
        )
    for found, _ in read.values():
        for region in found.regions:
            region.label = spelt[region.label]
    labelled = {
        name: LabelledSlide(slides[name], Item(name), found) for name, (found, _) in read.items()
    }
    return SlideSet(source, labelled, notes)
