"""What would make a dataset's scores mislead, found before any is computed."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from histopick._utils.text import truncated_list
from histopick.datasets.columns import describe_columns
from histopick.datasets.decoding import Decoded
from histopick.datasets.listing import Item, Sample
from histopick.datasets.measurements import signs_of_a_scale
from histopick.errors import InputError
from histopick.schemas.datasets import EXAMPLE, FOR_MEASUREMENTS, ColumnRole

LEAST_ODD_SHARE = 0.25  # of dark or blank images. A class of background makes up less


class Findings(BaseModel):
    """Of decoding a run of items."""

    notes: list[str] = []
    warnings: list[str] = []
    looks: dict[str, int] = {}  # how many are dark, blank or usual
    fingerprints: list[str] = []  # of each readable item's pixels

    def add(self, decoded: Decoded) -> None:
        self.notes += [note for note in decoded.notes if note not in self.notes]
        self.warnings += [warning for warning in decoded.warnings if warning not in self.warnings]
        self.looks[decoded.look] = self.looks.get(decoded.look, 0) + 1
        self.fingerprints.append(decoded.fingerprint)


def notes_on(sample: Sample) -> list[str]:
    listing = sample.listing
    return [*listing.notes, *notes_on_columns(listing.source, listing.columns)]


def notes_on_columns(source: Path, columns: dict[str, ColumnRole]) -> list[str]:
    return [f"{source.name}: {describe_columns(columns)}"] if columns else []


def warnings_on(sample: Sample) -> list[str]:
    listing = sample.listing
    return [*listing.warnings, *check_items(listing.source, sample.items, listing.columns)]


def check_items(source: Path, items: list[Item], columns: dict[str, ColumnRole]) -> Iterator[str]:
    """Refuse an item with several labels, and otherwise yield warnings."""
    label = next((column for column, role in columns.items() if role == "label"), None)
    counts = Counter(item.label or "" for item in items)
    if label and signs_of_a_scale(counts):
        yield (
            f"{source.name}: its `{label}` holds {len(counts):,} different numbers, such as "
            f"{truncated_list(counts, 3)}. If they are classes, give them names. {FOR_MEASUREMENTS}"
        )
    if lists := [value for value in counts if re.fullmatch(r"\[.*,.*\]", value)]:
        raise InputError(f"{source.name}: {lists[0]} is several labels. Give each item one class.")


def notes_in(source: Path, findings: Iterable[Findings]) -> list[str]:
    return _summary(source, (note for each in findings for note in each.notes))


def warnings_in(source: Path, findings: Sequence[Findings]) -> list[str]:
    kinds = {w.partition(EXAMPLE)[0]: w for each in findings for w in each.warnings}
    warnings = _summary(source, kinds.values())
    looks = sum((Counter(each.looks) for each in findings), Counter[str]())
    remedies = {"nearly black": "Check their scale.", "blank": "Check that they show tissue."}
    warnings += [
        f"{source.name}: {looks[look]:,} of its {looks.total():,} images are {look}. {remedy}"
        for look, remedy in remedies.items()
        if looks[look] >= max(1, LEAST_ODD_SHARE * looks.total())
    ]
    return warnings


def _summary(source: Path, remarks: Iterable[str], most: int = 5) -> list[str]:
    distinct = [f"{source.name}: {remark}" for remark in dict.fromkeys(remarks)]
    rest = [f"{source.name}: {len(distinct) - most:,} more of that kind."]
    return distinct[:most] + rest * (len(distinct) > most)
