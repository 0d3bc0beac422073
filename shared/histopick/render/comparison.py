"""A comparison as tables and remarks, which the terminal, the dashboard and LaTeX only format."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.comparisons import ComparedColumn, ComparedRow, Comparison
from histopick.schemas.selections import Estimate
from histopick.selection.summary import estimate
from histopick.tables.names import key

Metrics = str | Iterable[str] | Mapping[str, str]

OF_SCORES = (
    "In brackets are 95% intervals. A dash means that there is no score. A picked checkpoint's "
    "benchmark scores are a little too high, because it was picked for them. Its held-out scores "
    "are not."
)
OF_DIFFERENCES = (
    "Differences are of the measured scores, with paired intervals. The order and the verdict rest "
    "on the smoothed curves."
)
OF_SEEDS = "A row of seeds is the mean of their own picks, and its intervals cover their spread."


class Line(NamedTuple):
    row: ComparedRow
    cells: list[str]  # the first is its name
    best: set[int]  # the cells that lead their columns


class Part(NamedTuple):
    key: str
    title: str
    header: list[str]
    lines: list[Line]

    @property
    def cells(self) -> list[list[str]]:
        return [line.cells for line in self.lines]


def parts_of(comparison: Comparison) -> list[Part]:
    """Return the tables that have something to show."""
    columns, runs, rows = comparison.columns, comparison.runs, comparison.rows
    axes = {row.axis for row in rows if row.pick != "reference"}
    axis, titles = " or ".join(sorted(axes)) or "-", [column.title for column in columns]
    held_out = [column for column in columns if column.held_out]

    def place(row: ComparedRow) -> str:
        if row.seeds:
            return f"{len(row.seeds)} seeds"
        position = f"{row.axis} {row.epoch}" if len(axes) > 1 else str(row.epoch)
        return "-" if row.pick == "reference" else position

    def each(found: dict[str, Estimate], among: list[ComparedColumn], sign: str = "") -> list[str]:
        return [estimate(found.get(column.name), sign) for column in among]

    def line(row: ComparedRow, *cells: str, best: Iterable[int] = ()) -> Line:
        return Line(row, [row.name, *cells], {*best})

    parts = [
        Part(
            "runs",
            "Each run's recommended checkpoint",
            ["run", axis, *titles, "from the best"],
            [
                line(
                    row,
                    place(row),
                    *each(row.scores, columns),
                    estimate(row.difference if number else None, "+"),
                    best=(n for n, c in enumerate(columns, start=2) if _leads(row, c, runs)),
                )
                for number, row in enumerate(runs)
                if len(runs) > 1
            ],
        ),
        Part(
            "differences",
            f"Each task's difference from {runs[0].name if runs else ''}",
            ["run", *titles],
            [line(row, *each(row.differences, columns, "+")) for row in runs if row.differences],
        ),
        Part(
            "picks",
            "Every pick, and the final checkpoint",
            ["run", "pick", axis, *titles],
            [line(row, row.pick, place(row), *each(row.scores, columns)) for row in rows],
        ),
        Part(
            "changes",
            "Each pick's difference from the final checkpoint, on the held-out tasks",
            ["run", "pick", axis, *(column.title for column in held_out)],
            [
                line(row, row.pick, place(row), *each(row.changes, held_out, "+"))
                for row in rows
                if any(column.name in row.changes for column in held_out)
            ],
        ),
    ]
    return [part for part in parts if part.lines]


def legend_of(comparison: Comparison) -> str:
    has_seeds = any(row.seeds for row in comparison.runs)
    return " ".join(
        [OF_SCORES, *[OF_DIFFERENCES] * bool(comparison.verdict), *[OF_SEEDS] * has_seeds]
    )


def _leads(row: ComparedRow, column: ComparedColumn, runs: list[ComparedRow]) -> bool:
    values = [each.scores[column.name].value for each in runs if column.name in each.scores]
    best = min if column.direction == "lower" else max
    return (
        len(values) > 1
        and column.name in row.scores
        and row.scores[column.name].value == best(values)
    )


def name_and_thing(text: str, exists: Callable[[str], bool]) -> tuple[str | None, str]:
    """Split `NAME=THING`. Both may hold a `=`, so the longest thing that exists is meant."""
    cuts = [place for place, character in enumerate(text) if character == "=" and place]
    if cuts and not exists(text):
        for cut in cuts:
            if exists(text[cut + 1 :]):
                return text[:cut], text[cut + 1 :]
    return None, text


def chosen_metrics(asked: Metrics, titles: Mapping[str, str]) -> dict[str, str]:
    """Return the titles of the metrics that are asked for, in that order, or else of all."""
    known = {key(name): name for name in titles}
    if isinstance(asked, Mapping):
        pairs: list[tuple[str | None, str]] = [*asked.items()]
    else:
        texts = [asked] if isinstance(asked, str) else asked
        pairs = [name_and_thing(text, lambda name: key(name) in known) for text in texts]
    chosen = {}
    for title, typed in pairs:
        if (name := known.get(key(typed))) is None:
            raise InputError(
                f"No metric is named {typed!r}. These can be shown: {truncated_list(titles, 30)}."
            )
        chosen[name] = title or titles[name]
    return chosen or dict(titles)
