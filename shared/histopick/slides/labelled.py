"""Slides with a label each, from a table, or with outlines of labelled regions."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from histopick.datasets.layouts import images_and_masks, monuseg
from histopick.datasets.layouts.manifest import LABEL_KEYS, PATH_KEYS, filled_cell
from histopick.datasets.listing import IMAGE_SUFFIXES, groups_in, spellings
from histopick.errors import InputError
from histopick.files import entries, is_file, walk
from histopick.schemas.slides import Regions
from histopick.slides import regions
from histopick.slides.discovery import SLIDE_SUFFIXES, find_slides
from histopick.tables import names
from histopick.tables.records import SPREADSHEET_SUFFIXES, Header, Records, read_records
from histopick.text import truncated_list

SLIDE_KEYS = ("slide", "slide_id", "slide_name", "slide_path", "slide_file", "wsi")
PATIENT_WORDS = {"patient", "subject", "case", "participant"}
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", *SPREADSHEET_SUFFIXES)

_HEADER = Header(
    "a path or slide column", lambda keys: not keys.isdisjoint(SLIDE_KEYS + PATH_KEYS), 1
)


@dataclass(frozen=True)
class LabelledSlide:
    path: Path
    label: str | None = None
    patient: str | None = None
    regions: Regions | None = None


@dataclass(frozen=True)
class SlideSet:
    source: Path
    slides: dict[str, LabelledSlide]
    notes: list[str] = field(default_factory=list)

    @property
    def has_outlines(self) -> bool:
        return any(slide.regions for slide in self.slides.values())

    def grouped_by(self, pattern: str) -> "SlideSet | None":
        """With patients from the slides' paths, or None if the pattern matches none of them."""
        root = self.source if self.source.is_dir() else self.source.parent
        patients = zip(self.slides, groups_in(list(self.slides), pattern, root), strict=False)
        slides = {name: replace(self.slides[name], patient=patient) for name, patient in patients}
        note = f"{self.source.name}: --group-regex gives the patients."
        return SlideSet(self.source, slides, [*self.notes, note]) if slides else None


def read_slide_set(source: Path, method: str | None) -> SlideSet | None:
    """None for what is a dataset of images."""
    if not source.is_dir():
        is_table = source.exists() and source.suffix.lower() in TABLE_SUFFIXES
        return _from_table(source, method) if is_table else None
    tables = [path for path in entries(source) if path.suffix.lower() in (".csv", ".tsv", ".xlsx")]
    if len(tables) == 1 and (method == "slide" or any(map(_is_only_a_slide, walk(source)))):
        return _from_table(tables[0], method)
    if method == "slide":
        raise InputError(f"{source}: give the table with the columns slide and label.")
    return None if monuseg.read(source) or images_and_masks.read(source) else _outlined(source)


def _is_only_a_slide(name: str) -> bool:
    return name.lower().endswith(SLIDE_SUFFIXES) and not name.lower().endswith(IMAGE_SUFFIXES)


def _from_table(table: Path, method: str | None) -> SlideSet | None:
    records = read_records(table, _HEADER)
    files = records.find(*PATH_KEYS)
    if (
        files
        and method != "slide"
        and not any(_is_only_a_slide(r.get(files, "")) for _, r in records.rows)
    ):
        return None  # a manifest of tiles
    column, patient = files or records.find(*SLIDE_KEYS), _patient_column(records)
    if column is None:
        raise InputError(f"{table} has no path or slide column.")
    label_column, finder = _label_column(records, patient), _Finder(table.parent)
    cells = [
        [name and filled_cell(records, line, row, name) for name in (column, label_column, patient)]
        for line, row in records.rows
    ]
    spelt, slides, missing = (
        spellings(str(label) for _, label, _ in cells),
        dict[str, LabelledSlide](),
        [],
    )
    for (line, _), (typed, label, who) in zip(records.rows, cells, strict=True):
        if (found := finder.find(str(typed), records.place(line))) is None:
            missing.append(typed)
            continue
        slide = LabelledSlide(found[1], spelt[str(label)], who and who.casefold())
        if slides.setdefault(found[0], slide) != slide:
            raise InputError(
                f"{records.place(line)}: {typed} is listed above with another label or patient. "
                "Keep one of the rows."
            )
    if missing or not slides:
        raise InputError(
            f"{table}: no slide file for {truncated_list(missing, 10) or 'it'} "
            f"below {table.parent}. "
            "Give each one's path, or remove its row."
        )
    unlisted = [name for name in finder.slides if name not in slides]
    notes = (
        [f"{table} does not list {truncated_list(unlisted, 10)}, so these are not used."]
        if unlisted
        else []
    )
    unused = [name for name in records.columns if name not in (column, label_column, patient)]
    notes.append(
        f"{table.name}: the label is {label_column}, and the patient {patient or 'is not given'}."
        + (f" Not used: {truncated_list(unused, 10)}." if unused else "")
    )
    return SlideSet(table, dict(sorted(slides.items())), records.warnings + notes)


def _patient_column(records: Records) -> str | None:
    """Such as `Patient ID` or `bcr_patient_barcode`, but not `patient_age`."""
    identifiers = {"id", "barcode", "bcr", "submitter", "number", "no", "name", "uuid"}
    for column in records.columns:
        if (
            words := set(names.words(column))
        ) & PATIENT_WORDS and words <= PATIENT_WORDS | identifiers:
            return column
    return None


def _label_column(records: Records, patient: str | None) -> str:
    others = [
        c for c in records.columns if names.key(c) not in SLIDE_KEYS + PATH_KEYS and c != patient
    ]
    if column := records.find(*LABEL_KEYS) or (others[0] if len(others) == 1 else None):
        return column
    raise InputError(
        f"{records.source} has no label column, among {truncated_list(records.columns, 10)}. "
        "Name one so."
    )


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
        notes.append(f"{truncated_list(bare, 10)}: with no outlines, these are not used.")
    for found, _ in read.values():
        for region in found.regions:
            region.label = spelt[region.label]
    labelled = {
        name: LabelledSlide(slides[name], regions=found) for name, (found, _) in read.items()
    }
    return SlideSet(source, labelled, notes)
