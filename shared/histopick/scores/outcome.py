"""What a method gives back for one checkpoint on one dataset."""

import csv
import io
import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from histopick._utils.arrays import Array
from histopick.schemas.datasets import Index
from histopick.schemas.runs import Chart
from histopick.tables.writing import as_text

# In `details`: the main score at each site, or None where it has none. Then the worst is a score.
BY_SITE, WORST_SITE = "sites", "worst_site"
SITE_ITEMS = "site_items"  # in `details` too: how many items each site was tested on
SAMPLES, SAMPLES_TABLE = "samples.npz", "samples.csv"
_NUMBER = re.compile(r"[+-][\d.]+(e[+-]?\d+)?", re.I)


@dataclass
class Outcome:
    """A method's scores, by name. `score` makes one that also holds their noise."""

    scores: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    samples: dict[str, Array] = field(default_factory=dict)  # per-sample outcomes, stored as a blob
    files: dict[str, bytes] = field(default_factory=dict)  # pictures to keep, by name
    charts: list[Chart] = field(default_factory=list)
    resampled: list[float] = field(default_factory=list)  # the main score, on resampled test sets
    repeated: list[float] = field(default_factory=list)  # and in each repeat
    main: str | None = None  # the score that those two are of
    warnings: list[str] = field(default_factory=list)
    # What the file, and not the protocol, decided. Scores of different variants do not compare.
    variant: str = ""


def samples_csv(samples: bytes, index: Index, classes: list[str] | None) -> str:
    """Write a row for each test item of each repeat."""
    with np.load(io.BytesIO(samples)) as file:
        arrays = dict(file)
    items = arrays.pop("items", None)
    count = len(next(iter(arrays.values())) if items is None else items)
    columns: dict[str, list[Any]] = {}
    known = {"path": index.paths, "label": index.labels, "group": index.groups, "site": index.sites}
    for name, values in known.items():
        columns |= {name: [values[i] for i in items]} if values and items is not None else {}
    for name, array in arrays.items():
        if classes and name == "decided":
            columns["predicted"] = [classes[number] for number in array]
        elif array.shape == (count,) and not (classes and name == "labels"):
            columns[name] = array.tolist()
        elif array.ndim == 2 and len(array) == count:
            is_by_class = classes and name == "probabilities"
            titles = [f"probability_{c}" for c in classes or ()] if is_by_class else None
            titles = titles or [f"{name}_{number}" for number in range(array.shape[1])]
            columns |= zip(titles, array.T.tolist(), strict=True)
    for name, values in index.attributes.items() if items is not None else ():
        columns[f"item_{name}" if name in columns else name] = [values[i] for i in items]
    text = io.StringIO()
    rows = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    return as_text(value) if isinstance(value, str) and not _NUMBER.fullmatch(value) else value
