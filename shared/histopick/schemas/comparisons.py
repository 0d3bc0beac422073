"""Several runs side by side, and their curves."""

from collections.abc import Sequence
from itertools import compress
from statistics import NormalDist
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from histopick.schemas.common import Axis, Id
from histopick.schemas.selections import Direction, Estimate, TableOptions

Z_95 = NormalDist().inv_cdf(0.975)


class ComparisonRequest(TableOptions):
    run: Annotated[list[Id], Field(min_length=1, max_length=100)]
    name: list[Annotated[str, Field(max_length=200)]] = Field(
        [], description="For each run, a name or nothing. Runs of one name are seeds of a recipe."
    )
    curves: bool = Field(False, description="With each run's curves.")

    @model_validator(mode="after")
    def _a_name_each(self) -> Self:
        if self.name and len(self.name) != len(self.run):
            raise ValueError("give a name for each run, or for none")
        return self


class ComparedColumn(BaseModel):
    name: str
    title: str = Field("", description="Its heading.")
    held_out: bool
    direction: Direction = "higher"
    protocol: str | None = Field(description="What its scores have in common; null if reported.")


class ComparedRow(BaseModel):
    run: str
    name: str = Field("", description="The name that it was given, or its model's, or its run's.")
    seeds: list[str] = Field([], description="The runs that it is the mean of, each at its pick.")
    pick: str = Field(
        description="`recommended`, a pick, `final`, or `reference` for a run of one checkpoint."
    )
    epoch: int = Field(description="Of seeds, the first one's.")
    axis: Axis = "epoch"
    scores: dict[str, Estimate]
    difference: Estimate | None = Field(
        None, description="In measured mean score from the first of `runs`, with a paired interval."
    )
    differences: dict[str, Estimate] = Field({}, description="The same for each score.")
    changes: dict[str, Estimate] = Field(
        {}, description="Of each held-out score from the run's final checkpoint, paired too."
    )


class Series(BaseModel):
    """One run's curve of one metric."""

    run: str
    metric: str
    title: str
    axis: Axis
    epochs: list[int]
    values: list[float]
    stderr: list[float] | None
    direction: Direction = "higher"
    picks: dict[str, int] = Field(description="The epochs of the recommendation and the picks.")
    floor: float | None = Field(None, description="The score of random weights.")
    is_model: bool = Field(False, description="It has one score, and no place in time.")

    @classmethod
    def of(
        cls, epochs: Sequence[Any], values: Sequence[Any], stderr: Sequence[Any] | None, **rest: Any
    ) -> Self:
        """Make a series, without the gaps."""
        has_one = [value is not None for value in values]
        return cls(
            epochs=[*compress(epochs, has_one)],
            values=[*compress(values, has_one)],
            stderr=[*compress(stderr, has_one)] if stderr else None,
            **rest,
        )

    def estimates(self) -> dict[int, Estimate]:
        """Give each epoch's score with its 95% interval, for tables and figures alike."""
        if not self.stderr:
            return {e: Estimate(value=v) for e, v in zip(self.epochs, self.values, strict=True)}
        is_a_share = self.direction == "higher" and max(self.values) <= 1
        return {
            epoch: Estimate(
                value=value,
                low=value - Z_95 * error,
                high=min(value + Z_95 * error, 1) if is_a_share else value + Z_95 * error,
            )
            for epoch, value, error in zip(self.epochs, self.values, self.stderr, strict=True)
        }


class Placed(BaseModel):
    model: str
    is_published: bool
    scores: dict[str, float] = Field(description="Balanced accuracies, by dataset.")
    mean: float = Field(description="Of the validation splits.")


class Leaderboard(BaseModel):
    source: str
    rows: list[Placed] = Field(description="The best first.")
    warnings: list[str]


class Comparison(BaseModel):
    columns: list[ComparedColumn]
    rows: list[ComparedRow]
    runs: list[ComparedRow] = Field([], description="Each run's recommendation, best first.")
    curves: list[Series] = Field([], description="If they were asked for; best run first.")
    verdict: str | None = Field(None, description="Which run to use, and how surely.")
    warnings: list[str]
    problems: list[str] = Field([], description="Jobs of reference models that failed.")
    published: Leaderboard | None = Field(None, description="If it was asked for.")
