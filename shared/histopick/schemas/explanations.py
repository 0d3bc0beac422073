"""Whether a run's benchmarks can be believed, and what changed after its best checkpoint."""

from typing import Literal

from pydantic import BaseModel, Field, computed_field

from histopick.schemas.common import Axis

Needed = Literal["patients", "repeats", "checkpoints", "difficulty"]
Quality = Literal["informative", "noise", "saturated", "too_few_checkpoints"]


class Remedy(BaseModel):
    """What would help a benchmark most."""

    more: Needed
    times: int | None = Field(None, description="As many patients or repeats as now.")
    noise: float | None = Field(None, description="What the noise would then be.")
    text: str


class BenchmarkQuality(BaseModel):
    verdict: Quality
    signal: float | None = Field(
        None, description="The standard deviation of the true curve, over the later three quarters."
    )
    noise: float | None = Field(None, description="That of one score about the curve.")
    detectable: float | None = Field(
        None, description="The gap between two checkpoints that it would show four times in five."
    )
    remedy: Remedy | None = None
    random_weights: float | None = Field(None, description="The score before any training.")
    above_random: bool | None = Field(None, description="The recommended checkpoint surely is.")


class Loss(BaseModel):
    """A class or a site on which the last checkpoint is surely worse than the recommended one."""

    benchmark: str
    kind: Literal["class", "site"]
    name: str
    items: int
    change: float = Field(description="In the share of items that are right, or in their score.")
    interval: tuple[float, float] = Field(description="All that were looked at share its 95%.")


class Mistake(BaseModel):
    """A test item that the recommended checkpoint gets right, and the last one wrong."""

    benchmark: str
    dataset: int
    item: int = Field(description="Its place in the dataset.")
    label: str
    predicted: str


class Losses(BaseModel):
    parts: list[Loss] = Field([], description="The largest first.")
    sentences: list[str] = Field([], description="One for each benchmark, in that order.")
    mistakes: list[Mistake] = Field([], description="A few, of the benchmarks that surely lost.")


class Explanation(BaseModel):
    axis: Axis
    epoch: int = Field(description="The recommended checkpoint.")
    final_epoch: int
    benchmarks: dict[str, BenchmarkQuality] = Field(description="Those that vote.")
    alarm: str | None = Field(None, description="If it is not surely above random weights.")
    collapse: str | None = Field(None, description="If the rank metrics show one.")
    decline: str | None = Field(None, description="The benchmarks that have surely got worse.")
    diagnoses: list[str] = Field([], description="What else may explain a decline.")
    losses: Losses = Field(Losses(), description="The registry has them, at /runs/ID/losses.")

    @computed_field(description="What changed by the last checkpoint.")  # type: ignore[prop-decorator]
    @property
    def changes(self) -> list[str]:
        return [
            *filter(None, [self.collapse, *self.losses.sentences, self.decline, *self.diagnoses])
        ]

    def floors(self) -> dict[str, float]:
        known = ((name, own.random_weights) for name, own in self.benchmarks.items())
        return {name: floor for name, floor in known if floor is not None}
