"""Hold a measured figure to its target."""

import statistics
from collections.abc import Sequence

from pydantic import BaseModel, computed_field


class Figure(BaseModel):
    """The values of one measurement, one for each round. Their median must meet the target."""

    title: str
    values: list[float]
    unit: str
    at_least: float | None
    at_most: float | None

    @computed_field
    @property
    def met(self) -> bool:
        median = statistics.median(self.values)
        # A NaN compares as false with everything, so it is a miss.
        return (self.at_least is None or median >= self.at_least) and (
            self.at_most is None or median <= self.at_most
        )

    def __str__(self) -> str:
        measured = f"{statistics.median(self.values):.3g}{self.unit}"
        if len(self.values) > 1:
            measured += f" ({min(self.values):.3g} to {max(self.values):.3g})"
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = " and ".join(
            f"{side} {bound:g}{self.unit}" for side, bound in bounds.items() if bound is not None
        )
        return f"{self.title}: {measured}; target {target}: {'met' if self.met else 'MISSED'}"


reported: list[Figure] = []


def report(
    title: str,
    values: Sequence[float],
    unit: str = "×",
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print a figure beside its target, and keep it for `tools.bench`."""
    if at_least is None and at_most is None:
        raise TypeError(f"{title!r} has no target.")
    figure = Figure(title=title, values=values, unit=unit, at_least=at_least, at_most=at_most)
    reported.append(figure)
    print(figure, flush=True)
