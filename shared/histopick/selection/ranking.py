"""For a table of results: the runs in order, and their measured differences from the first."""

from collections.abc import Mapping
from typing import NamedTuple

from histopick.errors import InputError
from histopick.schemas.selections import Estimate
from histopick.selection.differences import Differences
from histopick.selection.run_set import RunSet
from histopick.selection.selecting import make_selection
from histopick.selection.verdict import Verdict
from histopick.selection.wording import among_runs, headline
from histopick.tables.table import MetricTable


class Ranking(NamedTuple):
    differences: dict[str, Estimate]  # in order
    verdict: str | None
    warnings: list[str]


def rank(tables: Mapping[str, MetricTable], *, from_first: bool = False) -> Ranking:
    if len((run_set := RunSet.of(tables)).candidates) < 2:
        return Ranking({}, None, [])
    try:
        verdict, measured = Verdict(run_set), Differences(run_set, smoothed=False)
    except InputError as error:
        return Ranking({}, None, [str(error)])
    order = [*range(len(run_set.candidates))] if from_first else verdict.order.tolist()
    rows = measured.from_candidate(order[0], 0.95)[order]
    differences = {
        run_set.candidates[n].run: Estimate(value=value, low=low, high=high)
        for n, (value, low, high) in zip(order, rows, strict=True)
    }
    selection = verdict.applied_to(make_selection(verdict.best.table, assess=False))
    best = selection.recommended
    assert best
    best.file = None
    sentence = f"{headline(selection, best)}. {among_runs(selection, best)}"
    return Ranking(differences, sentence, [*verdict.limits()])
