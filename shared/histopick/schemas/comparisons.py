"""The picks of several runs, side by side."""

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


class Comparison(BaseModel):
    columns: list[ComparedColumn]
    rows: list[ComparedRow]
    runs: list[ComparedRow] = Field([], description="Each run's recommendation, best first.")
    verdict: str | None = Field(None, description="Which run to use, and how surely.")
    warnings: list[str]
    problems: list[str] = Field([], description="Jobs of reference models that failed.")

    def axis_title(self) -> str:
        return " or ".join(sorted({row.axis for row in self.rows})) or "epoch"
