"""Which checkpoints to measure next, and when more measuring is not worth its cost."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product
from typing import Any

import numpy as np

from histopick._utils.arrays import Array
from histopick.errors import InputError
from histopick.schemas.common import Axis
from histopick.schemas.selections import BENCHMARK_ROLES, ColumnNames, Selection, TableOptions
from histopick.schemas.suites import Budget
from histopick.selection.curves import root_of
from histopick.selection.noise import KnownNoise
from histopick.selection.votes import Votes
from histopick.tables.reading import read_table
from histopick.tables.table import Column, ScoreTable, Stated, make_columns

FIRST_ROUND = 5
LEAST_MEASURED = 9  # with fewer, the recommendation's interval is too narrow for its errors
WORTH_MEASURING = 0.001  # the expected gain in mean score
FAR_BEHIND = 0.05  # the best; such a score tells where not to look, and nothing of the curve
SMALL_NOISE = 0.0075  # of a difference; the curves see through this much
ON_A_PEAK, SHARP = 4, 0.015  # a peak is sharp if fewer checkpoints are this near to its top
DRAWS, MOST_CANDIDATES = 2000, 200
# A few points cannot show these, so each set of them is weighted by how well it fits.
LENGTHS = (0.08, 0.2, 0.5, 1.2)
AMPLITUDES = (0.004, 0.01, 0.025, 0.06)
SCATTERS = {0.001: 1, 0.002: 1, 0.004: 1, 0.008: 1, 0.02: 0.02}  # each with its prior weight


def suggest(
    table: Any,
    budget: Budget = 10,
    *,
    classification: ColumnNames = (),
    segmentation: ColumnNames = (),
    other: ColumnNames = (),
    rank: ColumnNames = (),
    ignore: ColumnNames = (),
    lower: ColumnNames = (),
    axis: Axis | None = None,
) -> list[int]:
    """Return the epochs to measure next, or none once the budget is spent. Missing scores are NaN.

    `budget` is how many checkpoints may be measured in all, or `auto` to go on until the answer is
    settled. `table`, `classification`, `segmentation`, `other`, `rank`, `ignore`, `lower` and
    `axis` are as for `select`.

    >>> table = {"epoch": range(1, 101), "crc_f1": [None] * 100}
    >>> histopick.suggest(table, budget="auto")
    [1, 7, 26, 57, 100]
    """
    if budget != "auto" and (not isinstance(budget, int | np.integer) or budget < 1):
        raise InputError(f"The budget must be a number of checkpoints or auto, and is {budget!r}.")
    metrics = read_table(table, TableOptions.among(locals()))
    if not _benchmarks(metrics):
        raise InputError("The table has no benchmark. Add a column such as crc_f1, empty at first.")
    epochs = np.array(metrics.epochs, float)
    for column in metrics.voting("rank") if budget != "auto" else ():
        epochs[~column.known] = np.nan  # the paper's rule could not pick it
    tried = Search(metrics).begun  # the scores that these still lack have failed
    return sorted(Search(metrics, epochs[np.isfinite(epochs)].tolist(), tried).next_round(budget))


def coarse_to_fine(count: int) -> Iterator[int]:
    """Yield the places of a run's checkpoints: the last, and then ever finer between the others."""
    time, distance = _time(count), np.full(count, np.inf)
    for place in (count - 1, 0)[:count]:
        distance = np.minimum(distance, np.abs(time - time[place]))
        yield place
    while count and distance.any():
        yield (place := int(distance.argmax()))
        distance = np.minimum(distance, np.abs(time - time[place]))


def _time(count: int) -> Array:
    """Put the checkpoints between 0 and 1. Scores move fastest at first, so it stretches that."""
    return np.asarray(np.sqrt(np.linspace(0, 1, count)))


@dataclass(frozen=True)
class Search:
    """A search for the checkpoint with the best mean score. Its estimates are never stored.

    `screens` names, for some benchmarks, the column that a candidate gets before the others. That
    is the benchmark's own, or its score on a small sample, which is compared only with itself.
    """

    table: ScoreTable
    available: Collection[int] = ()  # the epochs that can be measured
    tried: Collection[int] = ()  # whether they have a score or not
    screens: Mapping[str, str] = field(default_factory=dict)

    def next_round(self, budget: Budget, width: int = 1, *, may_grow: bool = False) -> list[int]:
        """Choose the first spread, or else up to `width` epochs. A growing run gets no more."""
        spent, least = int(self._is_spent.sum()), 0.0
        if budget == "auto":
            if spent >= FIRST_ROUND and not self.scored:  # the others would fail too
                return []
            left, least = len(self._epochs), WORTH_MEASURING * (spent >= LEAST_MEASURED)
        elif (left := max(0, budget - spent)) >= self._is_open.sum():
            return list(self._epochs[self._is_open].tolist())
        spread = self._epochs[[*islice(self._spread(may_grow), left)]].tolist()
        if spread or may_grow:
            return list(spread)
        return self.promising(min(left, width), least) or self._flank()[: min(1, left)]

    def promising(self, count: int, least: float = 0) -> list[int]:
        """Choose where the most may be gained, until all the rest promise less than `least`."""
        if not self.scored:
            return []
        places, gains = self._candidates, self._gains()
        gaps, is_left = np.cumsum(self._is_spent)[places], self._is_open[places]
        chosen: list[int] = []
        while len(chosen) < count and is_left.any() and gains.max(axis=1).mean() >= least:
            best = int(np.where(is_left, gains.mean(axis=0), -1).argmax())
            chosen.append(int(self._epochs[places[best]]))
            # Its neighbours wait for its score.
            gains, is_left = (gains - gains[:, [best]]).clip(min=0), is_left & (gaps != gaps[best])
        return chosen

    def could_beat(self, rival: "Search") -> bool:
        """Tell whether more measuring is expected to gain anything over another run's best."""
        own, theirs = ([c.name for c in each.table.benchmarks()] for each in (self, rival))
        if own != theirs or not (self.scored and rival.scored):
            return True
        lead = np.nanmax(rival._mean_by(self._votes)) - np.nanmax(self._means)
        return bool(lead <= 0 or self._gains(lead).max(axis=1).mean() >= WORTH_MEASURING)

    @cached_property
    def scored(self) -> list[int]:
        """Return the epochs that have every benchmark's score."""
        return list(self._epochs[self._is_scored].tolist())

    @property
    def begun(self) -> list[int]:
        """Return the epochs that have a score which some others still lack."""
        partial = [column.known for column in self.table.benchmarks() if not column.known.all()]
        return list(self._epochs[np.any(partial, axis=0)].tolist()) if partial else []

    @cached_property
    def behind(self) -> list[int]:
        """Return the epochs whose screens alone put their mean score far behind the best's."""
        if not self.scored:
            return []
        best, deficits = np.nanargmax(self._means), np.zeros(len(self._epochs))
        shares = self._votes.weights / self._votes.units
        for benchmark, share in zip(self.table.benchmarks(), shares, strict=True):
            screen = self.table.columns.get(self.screens.get(benchmark.name, ""))
            if screen and screen.known.any():
                doubt = 2 * 2**0.5 * KnownNoise.of(screen).typical
                deficits += share * (screen.sign * (screen.values[best] - screen.values) - doubt)
        return list(self._epochs[(deficits > FAR_BEHIND) & ~self._is_scored].tolist())

    @cached_property
    def _epochs(self) -> Array:
        return np.array(self.table.epochs, int)

    @cached_property
    def _is_scored(self) -> Array:
        # Once some have been tried, a benchmark that gives no score at all must not hold it up.
        columns = self.table.benchmarks() if len(self.tried) else _benchmarks(self.table)
        known = [column.known for column in columns]
        return np.asarray(np.all(known, axis=0) if known else np.zeros(len(self._epochs), bool))

    @cached_property
    def _is_spent(self) -> Array:
        return np.asarray(self._is_scored | np.isin(self._epochs, [*self.tried]))

    @cached_property
    def _is_known(self) -> Array:
        return np.asarray(self._is_scored | np.isin(self._epochs, self.behind))

    @cached_property
    def _is_open(self) -> Array:
        return np.asarray(~self._is_spent & np.isin(self._epochs, [*self.available]))

    @cached_property
    def _candidates(self) -> Array:
        """Return the places that are known, and the open ones or, of very many, an even share."""
        step = 1 + self._is_open.sum() // MOST_CANDIDATES
        return np.union1d(np.flatnonzero(self._is_scored), np.flatnonzero(self._is_open)[::step])

    @cached_property
    def _votes(self) -> Votes:
        return Votes.of(self.table.benchmarks())

    @cached_property
    def _means(self) -> Array:
        return self._mean_by(self._votes)

    @cached_property
    def _noise(self) -> float:
        """Return what is known of a mean score's noise, as against the run's other scores."""
        each = np.array([KnownNoise.of(column).typical for column in self.table.benchmarks()])
        return float(np.sqrt(self._votes.variance((each / self._votes.units) ** 2)))

    def _mean_by(self, votes: Votes) -> Array:
        scores = np.array([column.sign * column.values for column in self.table.benchmarks()])
        return votes.mean(scores / votes.units[:, None])

    def _spread(self, may_grow: bool) -> Iterator[int]:
        """Yield the ends of the run, and what else keeps all of it near a measured checkpoint."""
        time, step = _time(len(self._epochs)), 1 / (FIRST_ROUND - 1)
        is_known, is_open = self._is_known.copy(), self._is_open.copy()
        # Each newest checkpoint of a growing run is its last for a while.
        slacks = {1.0: step * may_grow, 0.0: 0.0}
        slacks |= {step * n: 0.75 * step for n in range(FIRST_ROUND - 2, 0, -1)}
        for wanted, slack in slacks.items() if is_open.any() else ():
            distance = np.abs(time - wanted)
            place = int(np.where(is_open, distance, np.inf).argmin())
            nearest = distance[is_known].min(initial=np.inf)
            if is_open[place] and nearest > max(slack, distance[place]):
                is_open[place], is_known[place] = False, True
                yield place

    def _flank(self) -> list[int]:
        """Choose a neighbour of a sharp peak. A lone high score would be taken for luck."""
        if not self.scored:
            return []
        deficit = np.nanmax(self._means) - self._means
        best, others = int(np.nanargmin(deficit)), np.sort(deficit[self._is_scored])
        is_sharp = len(others) > ON_A_PEAK and others[ON_A_PEAK] > SHARP + 3 * self._noise
        near = [place for step in (1, 2) for place in (best - step, best + step)]
        if not (is_sharp and 0 < best < len(deficit) - 1):
            return []
        return [int(self._epochs[p]) for p in near if 0 <= p < len(deficit) and self._is_open[p]]

    def _gains(self, lead: float = 0) -> Array:
        """Draw (draws, candidates) gains over the best measured checkpoint, and a rival's lead."""
        time, deficit = _time(len(self._epochs)), np.nanmax(self._means) - self._means
        places, random = self._candidates, np.random.default_rng(0)
        is_near = deficit < FAR_BEHIND + 2 * self._noise
        near = np.flatnonzero(is_near[places])
        curves, noises = _curves_through(
            time[places], near, -deficit[places[near]], self._noise, random
        )
        best = near[curves[:, near].mean(axis=0).argmax()]
        # A collapse may lie anywhere between a near checkpoint and one that is far behind.
        chance = np.interp(time[places], time[self._is_known], is_near[self._is_known])
        counts = (random.random((DRAWS, 1)) < chance) & (self._is_open[places] | (lead > 0))
        gains = curves - curves[:, [best]] - lead
        # A gain that is within the noise of a difference would never be shown.
        least = (2**0.5 * noises[:, None] - SMALL_NOISE).clip(min=0)
        return np.asarray(gains * (counts & (gains > least)))


def search_in(selection: Selection) -> Search:
    """Take up the search from a selection's table."""
    values = {name: np.array(own, float) for name, own in selection.table.items()}
    epochs = values.pop("epoch").astype(int).tolist()
    columns = make_columns(values, Stated(selection.columns, selection.directions))
    return Search(ScoreTable(epochs, columns), epochs)


def _curves_through(
    time: Array, rows: Array, values: Array, known: float, random: np.random.Generator
) -> tuple[Array, Array]:
    """Draw (draws, times) curves through the rows' values, and the noise that each supposes.

    They come from a mixture of Gaussian processes. `known` is the noise that is known.
    """
    kernels = {}
    for length in LENGTHS:  # Matérn 5/2
        apart = 5**0.5 * np.abs(time[:, None] - time) / length
        kernels[length] = (1 + apart + apart**2 / 3) * np.exp(-apart)

    def covariances(length: float, amplitude: float, noise: float) -> tuple[Array, Array]:
        with_all = amplitude**2 * kernels[length][rows] + 1  # the 1 stands for an unknown level
        return with_all, with_all[:, rows] + noise**2 * np.eye(len(rows))

    models = [*product(LENGTHS, AMPLITUDES, np.hypot([*SCATTERS], known))]
    misfits = np.array(
        [
            values @ np.linalg.solve(among, values) + np.linalg.slogdet(among)[1]
            for _, among in (covariances(*model) for model in models)
        ]
    )
    weights = np.resize([*SCATTERS.values()], len(models)) * np.exp((misfits.min() - misfits) / 2)
    counts = random.multinomial(DRAWS, weights / weights.sum())

    roots, drawn = {length: root_of(kernel) for length, kernel in kernels.items()}, []
    for (length, amplitude, noise), count in zip(models, counts, strict=True):
        with_all, among = covariances(length, amplitude, noise)
        free = amplitude * random.normal(size=(count, len(time))) @ roots[length].T
        misses = values - free[:, rows] - random.normal(0, noise, (count, len(rows)))
        drawn.append(free + np.linalg.solve(among, misses.T).T @ with_all)
    return np.concatenate(drawn), np.repeat([noise for *_, noise in models], counts)


def _benchmarks(table: ScoreTable) -> list[Column]:
    """List the benchmarks, empty ones too."""
    return [column for column in table.columns.values() if column.role in BENCHMARK_ROLES]
