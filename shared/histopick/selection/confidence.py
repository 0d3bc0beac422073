"""How sure one of the paper's picks is."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from histopick.arrays import Array
from histopick.errors import some
from histopick.schemas.selections import Confidence
from histopick.selection.contest import Contest
from histopick.selection.curves import LEAST_POINTS, Curves
from histopick.selection.posterior import Posterior
from histopick.tables.table import Column

MOST_ROWS = 5000
REPEATS, AT_ONCE = 200, 10  # more at once would only take memory, on a long table
NOISE_ALONE = 1.25  # a column that varies by no more than this many times its noise says nothing

OPTIMISM = "Measured scores at a pick are optimistic, since they chose it."


def limits_of(contest: Contest) -> Iterator[str]:
    if not can_judge(contest):
        yield f"The picks' confidence takes {LEAST_POINTS} to {MOST_ROWS:,} scored checkpoints."
    elif not contest.has_curves:
        yield "The picks' confidence takes the rank metrics as exact."


def can_judge(contest: Contest) -> bool:
    is_known = all(c.resampled is not None or c.stderr is not None for c in contest.benchmarks)
    return 1 < len(contest.rows) <= MOST_ROWS and (contest.has_curves or is_known)


def confidence_in(places: Mapping[Contest, int], *, smooth: bool) -> Iterator[Confidence]:
    """Of each pick, given its place among its contest's rows. They share the imagined repeats."""
    random, wins = np.random.default_rng(0), Counter[Contest]()
    for _ in range(0, REPEATS, AT_ONCE):
        drawn: dict[Column, tuple[Array, Array]] = {}
        for contest, place in places.items():
            drawn |= {
                c: _draws(contest.curves, c, random) for c in contest.columns if c not in drawn
            }
            repeats = [_voted_on(contest, c, *drawn[c], smooth=smooth) for c in contest.columns]
            wins[contest] += sum(
                contest.vote(each.T).winner() == place for each in np.stack(repeats, 1)
            )
    for contest, place in places.items():
        row = contest.rows[place]
        yield Confidence(
            chance=wins[contest] / REPEATS,
            tied=Posterior(contest.curves, contest.benchmarks, contest.rows).tied_with(row),
            gain={column.name: _gain(contest, column, row) for column in contest.benchmarks},
        )


def fragility(contest: Contest, place: int, *, smooth: bool) -> Iterator[str]:
    """Warnings about the columns that a pick hangs on."""
    values, epochs = contest.values(smooth=smooth), contest.epochs
    moves = [
        f"to {contest.curves.table.axis} {epochs[other]} without {column.name}"
        for number, column in enumerate(contest.benchmarks)
        if len(contest.benchmarks) > 1
        and (other := contest.vote(values, without=number).winner()) != place
    ]
    if moves:
        yield f"The {contest.name} pick moves {some(moves, 10)}."
    for column in contest.benchmarks if contest.name == "all_round" and can_judge(contest) else ():
        scores = column.values[contest.rows]
        if 0 < scores.std(ddof=1) <= NOISE_ALONE * contest.curves[column].noise:
            yield (
                f"{column.name} spans {np.ptp(scores):.2g}, no more than its noise would, and the "
                "paper's scaling stretches that into a full vote."
            )


def _draws(curves: Curves, column: Column, random: np.random.Generator) -> tuple[Array, Array]:
    """What the column might truly be, and what might be measured: each (repeats, all rows)."""
    truths = curves[column].draws(curves.epochs, AT_ONCE, random)
    return truths, truths + curves[column].noise * random.standard_normal(truths.shape)


def _voted_on(
    contest: Contest, column: Column, truths: Array, measured: Array, *, smooth: bool
) -> Array:
    if column.role == "rank" and not contest.has_curves:
        return np.tile(column.values[contest.rows], (AT_ONCE, 1))
    return np.asarray((truths if smooth and contest.has_curves else measured)[:, contest.rows])


def _gain(contest: Contest, column: Column, row: int) -> tuple[float, float]:
    """The 95% interval of a row's measured gain over the final row."""
    curve, final = contest.curves[column], contest.final
    points = np.cumsum(column.known)[[row, final]] - 1
    variance = curve.known.of_difference(*points) + 2 * curve.scatter**2
    gain = column.sign * (column.values[row] - column.values[final])
    margin = 0 if row == final else 1.96 * np.sqrt(variance)
    return gain - margin, gain + margin
