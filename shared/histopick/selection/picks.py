"""The paper's three picks of a table: what they are made from, and how sure each is."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.schemas.common import Notice
from histopick.schemas.selections import Candidate, Confidence, Exclusion, Pick, PickName, Role
from histopick.selection import dual_metric
from histopick.selection.curves import LEAST_POINTS, Curves
from histopick.selection.noise import Gaussian
from histopick.tables.table import Column, ScoreTable, complete_rows

ROLES_BY_PICK: dict[PickName, tuple[Role, ...]] = {
    "all_round": ("classification", "segmentation"),
    "classification": ("classification",),
    "segmentation": ("segmentation",),
}
MOST_ROWS = 5000
REPEATS, AT_ONCE = 200, 10  # more at once would only take memory, on a long table
NOISE_ALONE = 1.25  # a column that varies by no more than this many times its noise says nothing
OPTIMISM = Notice(
    "optimism",
    "A picked checkpoint's measured scores are optimistic, because it was picked for them.",
)


@dataclass(frozen=True, eq=False)
class PickInputs:
    name: PickName
    curves: Curves
    benchmarks: list[Column]
    ranks: list[Column]
    rows: Array  # of the table: those that have a value in every column

    @property
    def columns(self) -> list[Column]:
        return self.benchmarks + self.ranks

    @property
    def epochs(self) -> Array:
        return np.asarray(self.curves.epochs[self.rows])

    @property
    def has_curves(self) -> bool:
        return len(self.rows) >= LEAST_POINTS

    @property
    def final(self) -> int:
        """Return the table's last row with every benchmark score."""
        return int(complete_rows(self.benchmarks)[-1])

    def values(self, *, smooth: bool = False) -> Array:
        """Return the values as (rows, columns)."""
        if smooth and self.has_curves:
            return np.column_stack([self.curves[c].mean_at(self.epochs) for c in self.columns])
        return np.column_stack([column.values[self.rows] for column in self.columns])

    def vote(self, values: Array, without: int | None = None) -> dual_metric.Vote:
        """Hold the vote on an array like that of `values`, perhaps without one benchmark."""
        oriented = values * [column.sign for column in self.columns]
        near_one = [column.direction == "near_one" for column in self.columns]
        oriented[:, near_one] = dual_metric.closeness_to_one(values[:, near_one])
        scores, ranks = np.hsplit(oriented, [len(self.benchmarks)])
        return dual_metric.vote(scores if without is None else np.delete(scores, without, 1), ranks)


def inputs_of_picks(curves: Curves) -> Iterator[PickInputs]:
    """Yield the inputs of each pick that the table has the columns for. Its rows may be none."""
    ranks = [] if curves.table.is_searched else curves.table.voting("rank")
    for name, roles in ROLES_BY_PICK.items():
        if ranks and (benchmarks := curves.table.voting(*roles)):
            yield PickInputs(name, curves, benchmarks, ranks, complete_rows(benchmarks + ranks))


def pick_of(inputs: PickInputs, *, smooth: bool) -> Pick:
    """Make a pick. Its scores and gains are the measured ones, even if smoothed ones chose it."""
    table, benchmarks, ranks = inputs.curves.table, inputs.benchmarks, inputs.ranks
    vote = inputs.vote(inputs.values(smooth=smooth))
    ranking = vote.ranking()
    candidates = [
        Candidate(
            epoch=table.epochs[inputs.rows[place]],
            score=vote.merit[place],
            pairs=[
                (benchmarks[b].name, ranks[r].name) for b, r in np.argwhere(vote.nominees == place)
            ],
        )
        for place in ranking
    ]
    winner, final, epoch = inputs.rows[ranking[0]], inputs.final, candidates[0].epoch
    return Pick(
        epoch=epoch,
        file=table.files.get(epoch),
        weights=table.weights.get(epoch),
        scores={column.name: column.values[winner] for column in inputs.columns},
        final_epoch=table.epochs[final],
        gain={c.name: c.sign * c.values[winner] - c.sign * c.values[final] for c in benchmarks},
        candidates=candidates,
    )


def shortcomings(table: ScoreTable, every: list[PickInputs], *, smooth: bool) -> Iterator[Notice]:
    """Say why a pick is lacking, or less than was asked for."""
    if table.is_searched and any(column.role == "rank" for column in table.columns.values()):
        remedy = "To get them, evaluate the run again with --budget 0."
        yield Notice("no_picks", f"The paper's picks need every checkpoint's scores. {remedy}")
    elif table.benchmarks() and not every:
        need = (
            "a classification or segmentation benchmark"
            if table.voting("rank")
            else "a rank metric (RankMe, LiDAR or α-ReQ), and there is no rank metric here"
        )
        yield Notice("no_picks", f"The paper's picks are not made: they need {need}.")
    for inputs in every:
        name, count = inputs.name, len(inputs.rows)
        if not count:
            columns = truncated_list((column.name for column in inputs.columns), 10)
            yield Notice("no_complete_row", f"No {name} pick: no checkpoint has all of {columns}.")
        if count == 1 < len(table.epochs):
            yield Notice(
                "no_rival", f"The {name} pick had no rival: every other checkpoint was left out."
            )
        if count and smooth and not inputs.has_curves:
            yield (
                Notice(
                    "not_smoothed",
                    f"The {name} pick is plain, and not smoothed: smoothing takes {LEAST_POINTS} "
                    "checkpoints.",
                )
            )


def exclusions(table: ScoreTable, every: list[PickInputs]) -> list[Exclusion]:
    lacking: dict[int, dict[PickName, list[str]]] = {}
    for inputs in every:
        for row in np.setdiff1d(np.arange(len(table.epochs)), inputs.rows):
            gaps = [c.name for c in inputs.columns if not np.isfinite(c.values[row])]
            lacking.setdefault(table.epochs[row], {})[inputs.name] = gaps
    return [_exclusion(table, epoch, lacking[epoch]) for epoch in sorted(lacking)]


def _exclusion(table: ScoreTable, epoch: int, lacking: Mapping[PickName, list[str]]) -> Exclusion:
    columns_by_cause: dict[str, list[str]] = {}
    for column in lacking["all_round"]:  # which needs every column that the others do
        columns_by_cause.setdefault(table.gaps.get((epoch, column), ""), []).append(column)
    reason = "; ".join(
        f"no {', '.join(columns)} {cause}".rstrip() for cause, columns in columns_by_cause.items()
    )
    return Exclusion(epoch=epoch, reason=reason, picks=list(lacking))


def limits_of(inputs: PickInputs) -> Iterator[Notice]:
    if not can_judge(inputs):
        yield (
            Notice(
                "no_confidence",
                f"How sure the paper's picks are is not shown. That takes {LEAST_POINTS} to "
                f"{MOST_ROWS:,} scored checkpoints.",
            )
        )
    elif not inputs.has_curves:
        yield (
            Notice(
                "exact_rank_metrics",
                "With so few checkpoints, the noise of the rank metrics is unknown, so the picks' "
                "confidence takes the rank metrics as exact.",
            )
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


def fragility(inputs: PickInputs, place: int, *, smooth: bool) -> Iterator[Notice]:
    """Yield warnings about the columns that a pick hangs on."""
    values, epochs = inputs.values(smooth=smooth), inputs.epochs
    moves = [
        f"to {inputs.curves.table.at(epochs[other])} without {column.name}"
        for number, column in enumerate(inputs.benchmarks)
        if len(inputs.benchmarks) > 1
        and (other := inputs.vote(values, without=number).winner()) != place
    ]
    if moves:
        yield Notice("fragile_pick", f"The {inputs.name} pick moves {truncated_list(moves, 10)}.")
    for column in inputs.benchmarks if inputs.name == "all_round" and can_judge(inputs) else ():
        scores = column.values[inputs.rows]
        if 0 < scores.std(ddof=1) <= NOISE_ALONE * inputs.curves[column].noise:
            yield (
                Notice(
                    "noisy_vote",
                    f"{column.name} spans {np.ptp(scores):.2g}, no more than its noise would. The "
                    "paper's rule scales every benchmark to one range, so this noise gets a full "
                    "vote in its picks.",
                )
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
    return Gaussian(gain, np.sqrt(0 if row == final else variance)).interval(0.95)
