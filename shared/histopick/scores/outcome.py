"""What a method gives back for one checkpoint on one dataset."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from histopick._utils.arrays import Array
from histopick.schemas.charts import Chart

# In `details`: the main score at each site, or None where it has none. Then the worst is a score.
BY_SITE, WORST_SITE = "sites", "worst_site"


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
