"""For a table of results: the runs in order, and their measured differences from the first."""

from collections.abc import Mapping
from typing import NamedTuple

from histopick.errors import InputError
from histopick.schemas.selections import Estimate
from histopick.selection.differences import Differences
from histopick.selection.entrants import Field
from histopick.selection.selecting import make_selection
from histopick.selection.verdict import Verdict
from histopick.tables.table import MetricTable
from histopick.wording import among_runs, headline


class Ranking(NamedTuple):
    differences: dict[str, Estimate]  # in order
    verdict: str | None
    warnings: list[str]


def rank(tables: Mapping[str, MetricTable], *, from_first: bool = False) -> Ranking:
    if len((field := Field.of(tables)).entrants) < 2:
        return Ranking({}, None, [])
    try:
        verdict, measured = Verdict(field), Differences(field, smoothed=False)
    except InputError as error:
        return Ranking({}, None, [str(error)])
    order = [*range(len(field.entrants))] if from_first else verdict.order.tolist()
    rows = measured.from_entrant(order[0], 0.95)[order]
    differences = {
        field.entrants[n].run: Estimate(value=value, low=low, high=high)
        for n, (value, low, high) in zip(order, rows, strict=True)
    }
    selection = verdict.applied_to(make_selection(verdict.best.table, assess=False))
    best = selection.recommended
    assert best
    best.file = None
    sentence = f"{headline(selection, best)}. {among_runs(selection, best)}"
    return Ranking(differences, sentence, [*verdict.limits()])
