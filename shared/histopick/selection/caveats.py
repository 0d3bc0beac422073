"""Sentences on what lies behind a run's curves, and on what to be wary of in a recommendation."""

from collections.abc import Iterator

import numpy as np

from histopick._utils.text import listed, truncated_list
from histopick.schemas.common import Notice
from histopick.schemas.selections import Pick
from histopick.selection.dual_metric import min_max
from histopick.selection.posterior import Posterior
from histopick.tables.names import rivals
from histopick.tables.table import ScoreTable

COLLAPSED_SHARE = 0.5  # of a rank metric's best so far
COLLAPSED_ALPHA = 1  # further from 1 than its best so far
LEAST_CHANGE = 0.05  # of a diagnostic, both of which run up to 1
# Which way is worse, whether it bears on dense tasks or on the others, and what that suggests.
DIAGNOSTICS = {
    "stain_stability": (-1, False, "the features have come to depend more on the stain"),
    "patch_locality": (1, True, "the patch tokens have become more like the class token"),
}


def of_columns(table: ScoreTable) -> Iterator[Notice]:
    for name, column in table.columns.items():
        values = column.values[column.known]
        if column.role != "ignored" and not (column.votes or table.is_searched):
            yield Notice("empty_column", f"{name} has no values, so it has no vote.")
        elif column.votes and len(values) > 1 and values.min() == values.max():
            yield Notice(
                "constant_column",
                f"{name} is the same for every checkpoint, so it cannot tell them apart.",
            )
    errors = [c.name for c in table.voting("other") if c.direction == "lower"]
    if guessed := [name for name in errors if name not in table.stated.roles]:
        yield (
            Notice(
                "guessed_error",
                f"By its name, {truncated_list(guessed)} is a benchmark's error, so it votes and "
                "lower is better. If it is a training loss, --ignore it.",
            )
        )


def of_collapse(table: ScoreTable, epoch: int) -> str | None:
    if not (signs := _signs_of_collapse(table, epoch)):
        return None
    return (
        f"The rank metrics show a collapse by the recommended {table.at(epoch)}: "
        f"{listed(signs.values())}. "
        "Tasks unlike these benchmarks may suffer there."
    )


def collapse_since(posterior: Posterior, place: int) -> str | None:
    """Tell of a collapse between that candidate and the last."""
    table = posterior.curves.table
    before, signs = (_signs_of_collapse(table, int(e)) for e in posterior.epochs[[place, -1]])
    new = listed(sign for name, sign in signs.items() if name not in before)
    return f"By {posterior.position(-1)} the rank metrics had collapsed: {new}." if new else None


def _signs_of_collapse(table: ScoreTable, epoch: int) -> dict[str, str]:
    """Compare each rank metric, as last measured by that epoch, against its best before."""
    signs, end = {}, table.epochs.index(epoch) + 1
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
            signs[column.name] = f"{column.name} went from {best:.3g} to {now:.3g}"
    return signs


def why_the_paper_differs(posterior: Posterior, pick: Pick, epoch: int) -> str:
    axis = posterior.curves.table.axis
    return f"The paper's rule picks {axis} {pick.epoch}, {_cause(posterior, pick, epoch)}."


def _cause(posterior: Posterior, pick: Pick, epoch: int) -> str:
    table = posterior.curves.table
    theirs, ours = table.epochs.index(pick.epoch), table.epochs.index(epoch)
    recommended = table.at(epoch)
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
    gain, std = posterior.mean_gain(over=place[epoch]).at(place[pick.epoch])
    why = "could be noise" if gain <= std else "is too small to give up later training for"
    return f"since it takes scores as they are, though the lead over {recommended} on {ahead} {why}"


def conflict(posterior: Posterior) -> str | None:
    """Describe two benchmarks that conflict, if each is surely worse at the other's peak."""
    names = [column.name for column in posterior.benchmarks]
    sides = rivals({column.name: column.role for column in posterior.benchmarks})
    if not all(sides):
        return None
    rows = [[names.index(name) for name in side] for side in sides]
    peaks = [int(posterior.means[own].mean(axis=0).argmax()) for own in rows]
    losses = []
    for own, peak, other in zip(rows, peaks, reversed(peaks), strict=True):
        gains, doubts = posterior.gains(over=peak).at((own, other))
        if -gains.sum() <= np.linalg.norm(doubts):
            return None
        losses.append(-(gains * posterior.units[own]).mean())
    accurate, robust = map(posterior.position, peaks)
    return (
        f"Accuracy ({listed(sides[0], 3)}) peaks at {accurate}, and robustness "
        f"({listed(sides[1], 3)}) at {robust}: taking {robust} gives up {losses[0]:.3f} of "
        f"accuracy for {losses[1]:.3f} of robustness."
    )


def diagnoses(posterior: Posterior, place: int) -> Iterator[str]:
    """Explain the benchmarks that have surely got worse since that candidate."""
    if collapse_since(posterior, place):  # which moves the diagnostics too
        return
    table, (gains, doubts) = posterior.curves.table, posterior.gains()
    fallen = [
        c
        for c, g, d in zip(posterior.benchmarks, gains, doubts, strict=True)
        if g[place] > d[place]
    ]
    for name, (worse, is_dense, meaning) in DIAGNOSTICS.items():
        hit = [c.name for c in fallen if (c.role == "segmentation") == is_dense]
        if hit and name in table.columns:
            then, now = table.columns[name].values[posterior.candidates[[place, -1]]]
            if worse * (now - then) >= LEAST_CHANGE:
                yield (
                    f"Meanwhile {name} went from {then:.2f} to {now:.2f}: {meaning}, which may "
                    f"explain {listed(hit, 3)}."
                )
