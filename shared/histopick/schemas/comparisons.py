"""The picks of several runs, side by side."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, Self

from pydantic import BaseModel, Field

from histopick.schemas.selections import Axis, Direction, Estimate


class ComparedColumn(BaseModel):
    name: str
    held_out: bool
    direction: Direction = "higher"
    protocol: str | None = Field(description="What its scores have in common; null if reported.")


class ComparedRow(BaseModel):
    run: str
    pick: str = Field(
        description="`recommended`, a pick, `final`, or `reference` for a run of one checkpoint."
    )
    epoch: int
    axis: Axis = "epoch"
    scores: dict[str, Estimate]
    difference: Estimate | None = Field(
        None, description="In measured mean score from the first of `runs`, with a paired interval."
    )


class Series(BaseModel):
    """One run's curve of one metric."""

    run: str
    metric: str
    axis: Axis
    epochs: list[int]
    values: list[float]
    stderr: list[float] | None
    picks: dict[str, int] = Field(description="The epochs of the recommendation and the picks.")

    @classmethod
    def of(
        cls,
        run: str,
        metric: str,
        axis: Axis,
        epochs: Sequence[Any],
        values: Sequence[Any],
        stderr: Sequence[Any] | None,
        picks: dict[str, int],
    ) -> Self:
        """Make a series, without the gaps."""
        has_one = [value is not None for value in values]
        return cls(
            run=run,
            metric=metric,
            axis=axis,
            epochs=[*compress(epochs, has_one)],
            values=[*compress(values, has_one)],
            stderr=[*compress(stderr, has_one)] if stderr else None,
            picks=picks,
        )


class Comparison(BaseModel):
    columns: list[ComparedColumn]
    rows: list[ComparedRow]
    runs: list[ComparedRow] = Field([], description="Each run's recommendation, best first.")
    curves: list[Series] = Field([], description="If they were asked for; best run first.")
    verdict: str | None = Field(None, description="Which run to use, and how surely.")
    warnings: list[str]
    problems: list[str] = Field([], description="Jobs of reference models that failed.")

    def best(self) -> dict[str, float]:
        """Return each column's best value among the runs."""
        scores = {
            c.name: [r.scores[c.name].value for r in self.runs if c.name in r.scores]
            for c in self.columns
        }
        choose = {c.name: min if c.direction == "lower" else max for c in self.columns}
        return {name: choose[name](own) for name, own in scores.items() if len(own) > 1}

    def axis_title(self) -> str:
        return " or ".join(sorted({row.axis for row in self.rows})) or "epoch"
