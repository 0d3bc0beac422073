"""Sentences on what to be wary of in a table, and in a recommendation."""

from collections.abc import Iterator

import numpy as np

from histopick._utils.text import listed, truncated_list
from histopick.schemas.selections import Pick
from histopick.selection.dual_metric import min_max
from histopick.selection.posterior import Posterior
from histopick.tables.table import MetricTable

COLLAPSED_SHARE = 0.5  # of a rank metric's best so far
COLLAPSED_ALPHA = 1  # further from 1 than its best so far


def of_columns(table: MetricTable) -> Iterator[str]:
    for name, column in table.columns.items():
        values = column.values[column.known]
        if column.role != "ignored" and not column.votes:
            yield f"{name} has no values, so it has no vote."
        elif column.votes and len(values) > 1 and values.min() == values.max():
            yield f"{name} is the same for every checkpoint, so it cannot tell them apart."
    errors = [c.name for c in table.voting("other") if c.direction == "lower"]
    if guessed := [name for name in errors if name not in table.stated.roles]:
        yield (
            f"By its name, {truncated_list(guessed)} is a benchmark's error, so it votes and "
            "lower is better. If it is a training loss, --ignore it."
        )


def of_collapse(table: MetricTable, epoch: int) -> str | None:
    """Compare each rank metric, as last measured by that epoch, against its best before."""
    signs, end = [], table.epochs.index(epoch) + 1
    for column in table.voting("rank"):
        values = column.values[:end][column.known[:end]]
        if not len(values):
            continue
        now = values[-1]
        if column.direction == "near_one":
            best = values[np.abs(values - 1).argmin()]
            has_collapsed = abs(now - 1) > abs(best - 1) + COLLAPSED_ALPHA
        else:
            best = values[(column.sign * values).argmax()]
            has_collapsed = 0 <= min(now, best) < COLLAPSED_SHARE * max(now, best)
        if has_collapsed:
            signs.append(f"{column.name} went from {best:.3g} to {now:.3g}")
    if not signs:
        return None
    return (
        f"The rank metrics show a collapse by the recommended {table.axis} {epoch}: "
        f"{listed(signs)}. Tasks unlike these benchmarks may suffer there."
    )


def why_the_paper_differs(posterior: Posterior, pick: Pick, epoch: int) -> str:
    axis = posterior.curves.table.axis
    return f"The paper's rule picks {axis} {pick.epoch}, {_cause(posterior, pick, epoch)}."


def _cause(posterior: Posterior, pick: Pick, epoch: int) -> str:
    table = posterior.curves.table
    theirs, ours = table.epochs.index(pick.epoch), table.epochs.index(epoch)
    recommended = f"{table.axis} {epoch}"
    if lacking := [name for name in pick.scores if not table.columns[name].known[ours]]:
        return f"since it leaves out {recommended}, which has no {listed(lacking)}"
    voters = [table.columns[name] for name in pick.gain]
    leads = np.array([c.sign * (c.values[theirs] - c.values[ours]) for c in voters])
    scores = np.column_stack([c.sign * c.values for c in voters])
    has_all = np.all([table.columns[name].known for name in pick.scores], axis=0)
    merit = dict(zip(np.flatnonzero(has_all), min_max(scores[has_all]).sum(axis=1), strict=True))
    if merit[ours] > merit[theirs] + 1e-9 and epoch not in [c.epoch for c in pick.candidates]:
        return f"since the rank metrics kept {recommended} from being nominated"
    if not leads.any():
        return "since it gives a tie to the earlier checkpoint"
    ahead = listed((voters[n].name for n in np.argsort(-leads) if leads[n] > 0), 3)
    behind = listed((voters[n].name for n in np.argsort(leads) if leads[n] < 0), 3)
    if not ahead:
        return "since that is where the smoothed curves are highest"
    if leads.sum() <= 0:
        return (
            f"since it stretches every benchmark to one range, so that a small lead on {ahead} "
            f"outweighs a larger loss on {behind}"
        )
    if unheard := [
        c.name
        for c in posterior.benchmarks
        if c not in voters and c.sign * (c.values[ours] - c.values[theirs]) > 0
    ]:
        return f"since it gives no vote to {listed(unheard, 3)}, where {recommended} is better"
    place = {e: int(np.abs(posterior.epochs - e).argmin()) for e in (pick.epoch, epoch)}
    gain, std = (each[place[pick.epoch]] for each in posterior.mean_gain(over=place[epoch]))
    why = "could be noise" if gain <= std else "is too small to give up later training for"
    return f"since it takes scores as they are, though the lead over {recommended} on {ahead} {why}"
