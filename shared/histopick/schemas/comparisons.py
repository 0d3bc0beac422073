"""The picks of several runs, side by side."""

from pydantic import BaseModel, Field

from histopick.schemas.selections import Axis, Direction


class Estimate(BaseModel):
    value: float
    low: float | None = Field(None, description="Of the 95% interval; null for a reported score.")
    high: float | None = None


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


class Comparison(BaseModel):
    columns: list[ComparedColumn]
    rows: list[ComparedRow]
    warnings: list[str]
    problems: list[str] = Field([], description="Jobs of reference models that failed.")

    def axis_title(self) -> str:
        return " or ".join(sorted({row.axis for row in self.rows})) or "epoch"
