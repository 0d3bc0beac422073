"""Slides with a label each, from a table, or with outlines of labelled regions."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from histopick._utils.files import digest_of, entries, fingerprint, is_file, walk
from histopick._utils.text import truncated_list
from histopick.datasets.columns import (
    FIRST_ROW_COUNTS,
    PATH_KEYS,
    Columns,
    filled_cell,
    label_among,
)
from histopick.datasets.groups import SLIDE_KEYS, patient_column
from histopick.datasets.layouts import nuclei, parquet
from histopick.datasets.layouts.contents import HDF5_SUFFIXES, TABLE_SUFFIXES, Contents
from histopick.datasets.listing import (
    IMAGE_SUFFIXES,
    Item,
    groups_in,
    keeping_patients_whole,
    nearest_name,
    spellings,
    with_one_spelling,
    without_measured_labels,
)
from histopick.datasets.slide import SLIDE_SUFFIXES, coordinate_files, find_slides, read_coordinates
from histopick.errors import InputError
from histopick.schemas.datasets import ColumnRole, Coordinates, Origin, Regions, StatedColumns
from histopick.slides import regions
from histopick.tables import names
from histopick.tables.formats import Header, read_records

CLAM_LOG = "process_list_autogen.csv"

_TCGA_SAMPLE = re.compile(r"tcga-\w\w-\w{4}-(\d)\d")
_TCGA = re.compile(r"tcga-\w\w-\w{4}(-\w+)*")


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
    stated: StatedColumns = field(default_factory=dict)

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
        return Origin(
            path=path,
            read_as="slides",
            group_regex=regex,
            columns=self.stated,
            state=digest_of(state),
        )


def read_slide_set(
    source: Path,
    method: str | None,
    stated: StatedColumns | None = None,
    needs_classes: bool | None = False,
) -> SlideSet | None:
    """Read labelled slides, or return None for images. The rest is as for `read_dataset`."""
    read_table = partial(
        _from_table, method=method, stated=stated or {}, needs_classes=needs_classes
    )
    if not source.is_dir():
        is_table = source.exists() and source.suffix.lower() in (*TABLE_SUFFIXES, ".txt", ".json")
        return read_table(source) if is_table and not _holds_images(source) else None
    tables = [p for p in entries(source) if p.suffix.lower() in TABLE_SUFFIXES]
    tables = [table for table in tables if table.name != CLAM_LOG]
    if len(tables) == 1 and (method == "slide" or any(map(_is_only_a_slide, walk(source)))):
        return read_table(tables[0])
    if method == "slide":
        raise InputError(f"{source}: give the table with the columns slide and label.")
    has_nuclei = any(read(source) for read in nuclei.READERS)
    return None if has_nuclei else _outlined(source)


def _holds_images(table: Path) -> bool:
    return parquet.read(Contents.of(table), labelled=False) is not None


def _is_only_a_slide(name: str) -> bool:
    return name.lower().endswith(SLIDE_SUFFIXES) and not name.lower().endswith(IMAGE_SUFFIXES)


def _from_table(
    table: Path, method: str | None, stated: StatedColumns, needs_classes: bool | None
) -> SlideSet | None:
    path_keys = (*map(names.key, stated.get("path", ())), *PATH_KEYS)
    slide_keys = (*map(names.key, stated.get("slide", ())), *SLIDE_KEYS)
    known = {*path_keys, *slide_keys, *map(names.key, stated.get("patient", ()))}
    wanted = "a path, slide or patient column (or name one with --column path=NAME)"
    header = Header(wanted, lambda keys: bool(known & keys or patient_column(keys)), 1)
    records = read_records(table, header)
    files = records.find(*path_keys)
    names_slides = any(_is_only_a_slide(row.get(files or "", "")) for _, row in records.rows)
    if files and method != "slide" and not names_slides:
        return None  # a manifest of tiles
    named = (*path_keys[: -len(PATH_KEYS)], *slide_keys[: -len(SLIDE_KEYS)])
    column = records.find(*named) or files or records.find(*SLIDE_KEYS)
    others = [c for c in records.columns if c != column and names.noun(c) not in SLIDE_KEYS]
    given: dict[ColumnRole, str | None] = {"image": column, "group": patient_column(others)}
    columns = Columns.among(records.columns, given, stated)  # a slide is no group here
    if (naming := column or columns["group"]) is None:
        raise InputError(f"{table} has no header with {wanted}.")
    notes = [notice.text for notice in records.notices]
    columns = columns.fitting([row for _, row in records.rows], notes, table.name)
    items = {
        place: columns.described(Item(filled_cell(row, naming, place)), row, place)
        for line, row in records.rows
        for place in [records.place(line)]
    }
    if (
        needs_classes is not False
        and not columns["label"]
        and (label := label_among(table, items.values(), notes, is_needed=bool(needs_classes)))
    ):
        labelled = _from_table(table, method, stated | {"label": [label]}, False)
        notes = [f"{table.name}: only `{label}` can be its label."]
        return labelled and replace(labelled, notes=notes + labelled.notes)
    tidy, roles = with_one_spelling([*items.values()]), columns.roles
    if measured := without_measured_labels(table, tidy, roles):
        tidy, roles, _ = measured
    slides = _slides_of(table, dict(zip(items, tidy, strict=True)), notes, by_patient=not column)
    slides = _with_coordinates(dict(sorted(slides.items())), table.parent, notes)
    return SlideSet(table, slides, [*dict.fromkeys(notes)], roles, stated=stated)


def _slides_of(
    table: Path, items: dict[str, Item], notes: list[str], *, by_patient: bool
) -> dict[str, LabelledSlide]:
    """Find the file of each row or, if its rows are patients, all the files of each."""
    finder, slides, missing = _Finder(table.parent), dict[str, LabelledSlide](), []
    for place, item in items.items():
        found = finder.of_patient(item.path) if by_patient else finder.find(item.path, place)
        missing += [] if found else [item.path]
        for name, path in found.items():
            slide = LabelledSlide(path, item._replace(path=name))
            if slides.setdefault(name, slide).item[:4] != slide.item[:4]:
                raise InputError(
                    f"{place}: {item.path} is listed above with another label, split or patient. "
                    "Keep one of the rows."
                )
            if slides[name] != slide:
                notes.append(f"{table.name}: {FIRST_ROW_COUNTS}")
    if by_patient and missing and slides:  # a clinical table lists a whole cohort
        notes.append(
            f"{table.name}: {truncated_list(missing, 10)} have no slide, and are not used."
        )
    elif missing or not slides:
        raise InputError(
            f"{table}: no slide file for {truncated_list(missing, 10) or 'it'} below "
            f"{table.parent}.{nearest_name(''.join(missing[:1]), finder.slides)} Give each one's "
            "path, or remove its row."
        )
    if unlisted := [name for name in finder.slides if name not in slides]:
        notes.append(
            f"{table} does not list {truncated_list(unlisted, 10)}, so these are not used."
        )
    return slides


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
    """A table names a slide by its path, its file's name or stem, or TCGA's barcode."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._named, self._of_patient = folder, defaultdict(set), defaultdict(set)
        self._of_sample: dict[str, set[str]] = defaultdict(set)
        self.slides = find_slides([folder], may_be_none=True)
        for name in self.slides:
            path = Path(name.casefold())
            for key in (name.casefold(), path.name, path.stem, *_barcodes(path.name)):
                self._named[key].add(name)
            # A patient's name is one of its folders, or the start of its own up to a separator.
            starts = (path.name[: end.start()] for end in re.finditer(r"[-_. ]", path.name))
            sample = _TCGA_SAMPLE.match(path.name)
            is_normal = sample and sample[1] == "1"  # tissue, which a tumour's label is not about
            for key in () if is_normal else (*path.parts[:-1], *starts):
                self._of_patient[key].add(name)
            if sample:
                self._of_sample[sample[0]].add(name)

    def of_patient(self, patient: str) -> dict[str, Path]:
        return {name: self.slides[name] for name in sorted(self._of_patient[patient.casefold()])}

    def find(self, typed: str, place: str) -> dict[str, Path]:
        typed = Path(typed.replace("\\", "/")).as_posix()
        keys = [typed.casefold(), *_barcodes(Path(typed).name.casefold())]
        found = sorted(next(filter(None, map(self._named.get, keys)), ()))
        if is_file(path := (self._folder / typed).resolve()) and keys[0] not in self._named:
            below = (name for name, own in self.slides.items() if own == path)
            return {next(below, path.relative_to(path.anchor).as_posix()): path}
        if len(found) > 1:
            raise InputError(f"{place}: {typed} could be {truncated_list(found)}. Give its path.")
        return {name: self.slides[name] for name in found or sorted(self._of_sample[keys[0]])}


def _barcodes(name: str) -> list[str]:
    """Return the barcode that a name of TCGA's begins with, before its file's UUID."""
    return [found[0]] if (found := _TCGA.match(name)) else []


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
