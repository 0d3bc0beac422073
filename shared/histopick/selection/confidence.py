"""How sure one of the paper's picks is."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.schemas.selections import Confidence
from histopick.selection.curves import LEAST_POINTS, Curves
from histopick.selection.pick_inputs import PickInputs
from histopick.tables.table import Column

MOST_ROWS = 5000
REPEATS, AT_ONCE = 200, 10  # more at once would only take memory, on a long table
NOISE_ALONE = 1.25  # a column that varies by no more than this many times its noise says nothing

OPTIMISM = "A picked checkpoint's measured scores are optimistic, because it was picked for them."


def limits_of(inputs: PickInputs) -> Iterator[str]:
    if not can_judge(inputs):
        yield (
            f"How sure the paper's picks are is not shown. That takes {LEAST_POINTS} to "
            f"{MOST_ROWS:,} scored checkpoints."
        )
    elif not inputs.has_curves:
        yield (
            "With so few checkpoints, the noise of the rank metrics is unknown, so the picks' "
            "confidence takes the rank metrics as exact."
        )


def can_judge(inputs: PickInputs) -> bool:
    is_known = all(c.has_known_noise for c in inputs.benchmarks)
    return 1 < len(inputs.rows) <= MOST_ROWS and (inputs.has_curves or is_known)


def confidence_in(
    places: Mapping[PickInputs, int], tied: list[int], *, smooth: bool
) -> Iterator[Confidence]:
    """Judge each pick, given its place among its rows. `tied` are the recommendation's ties."""
    random, wins = np.random.default_rng(0), Counter[PickInputs]()
    for _ in range(0, REPEATS, AT_ONCE):
        drawn: dict[Column, tuple[Array, Array]] = {}
        for inputs, place in places.items():
            drawn |= {c: _draws(inputs.curves, c, random) for c in inputs.columns if c not in drawn}
            repeats = [_voted_on(inputs, c, *drawn[c], smooth=smooth) for c in inputs.columns]
            wins[inputs] += sum(
                inputs.vote(each.T).winner() == place for each in np.stack(repeats, 1)
            )
    for inputs, place in places.items():
        row = inputs.rows[place]
        yield Confidence(
            chance=wins[inputs] / REPEATS,
            tied=tied,
            gain={column.name: _gain(inputs, column, row) for column in inputs.benchmarks},
        )


def fragility(inputs: PickInputs, place: int, *, smooth: bool) -> Iterator[str]:
    """Yield warnings about the columns that a pick hangs on."""
    values, epochs = inputs.values(smooth=smooth), inputs.epochs
    moves = [
        f"to {inputs.curves.table.axis} {epochs[other]} without {column.name}"
        for number, column in enumerate(inputs.benchmarks)
        if len(inputs.benchmarks) > 1
        and (other := inputs.vote(values, without=number).winner()) != place
    ]
    if moves:
        yield f"The {inputs.name} pick moves {truncated_list(moves, 10)}."
    for column in inputs.benchmarks if inputs.name == "all_round" and can_judge(inputs) else ():
        scores = column.values[inputs.rows]
        if 0 < scores.std(ddof=1) <= NOISE_ALONE * inputs.curves[column].noise:
            yield (
                f"{column.name} spans {np.ptp(scores):.2g}, no more than its noise would. The "
                "paper's rule scales every benchmark to one range, so this noise gets a full "
                "vote in its picks."
            )


def _draws(curves: Curves, column: Column, random: np.random.Generator) -> tuple[Array, Array]:
    """Draw what the column might truly be, and what might be measured: each (repeats, all rows)."""
    truths = curves[column].draws(curves.epochs, AT_ONCE, random)
    return truths, truths + curves[column].noise * random.standard_normal(truths.shape)


def _voted_on(
    inputs: PickInputs, column: Column, truths: Array, measured: Array, *, smooth: bool
) -> Array:
    if column.role == "rank" and not inputs.has_curves:
        return np.tile(column.values[inputs.rows], (AT_ONCE, 1))
    return np.asarray((truths if smooth and inputs.has_curves else measured)[:, inputs.rows])


def _gain(inputs: PickInputs, column: Column, row: int) -> tuple[float, float]:
    """Return the 95% interval of a row's measured gain over the final row."""
    curve, final = inputs.curves[column], inputs.final
    points = np.cumsum(column.known)[[row, final]] - 1
    variance = curve.known.of_difference(*points) + 2 * curve.scatter**2
    gain = column.sign * (column.values[row] - column.values[final])
    margin = 0 if row == final else 1.96 * np.sqrt(variance)
    return gain - margin, gain + margin
