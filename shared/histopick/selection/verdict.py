"""Which of several runs to use, and which of its checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import listed, truncated_list
from histopick.schemas.common import Notice
from histopick.schemas.selections import Selection, Standing
from histopick.selection.run_set import ASSUMED_ERROR, Differences, RunCandidate, RunSet
from histopick.selection.selecting import standard_errors
from histopick.tables.table import ScoreTable


class Verdict:
    def __init__(self, run_set: RunSet) -> None:
        self.run_set, self.differences = run_set, Differences(run_set, smoothed=True)
        self.order = np.argsort(-self.differences.means, kind="stable")
        self.ranked: list[RunCandidate] = [run_set.candidates[n] for n in self.order]

    @property
    def best(self) -> RunCandidate:
        return self.ranked[0]

    def applied_to(self, selection: Selection) -> Selection:
        """Add the verdict to `selection`, which is the best run's own."""
        assert selection.recommended
        standings, rival = self._standings(), self.ranked[1]
        low, high = (-end for end in reversed(standings[1].difference_interval))
        ahead, behind = (self.differences.values[:, n] for n in self.order[:2])
        names = [self.best.columns[name].name for name in self.run_set.benchmarks]
        is_clear = all(standing.difference_interval[1] < 0 for standing in standings[1:])
        changes = {
            "run": self.best.run,
            "verdict": "clear" if is_clear else "likely",
            "gain": -standings[1].difference,
            "interval": (low, high),
            "trades": dict(zip(names, (ahead - behind).tolist(), strict=True)),
            "reason": _trades_in_words(names, ahead - behind, rival.label)
            if is_clear
            else f"{listed(_tied(standings), 8)} cannot be told apart.",
        }
        own = selection.recommended
        standings[0] = standings[0].model_copy(update=dict(own) | {"run": self.best.run})
        return selection.model_copy(
            update={
                "run": self.best.run,
                "recommended": own.model_copy(update=changes),
                "runs": standings,
                "notices": [*dict.fromkeys(self._notices(selection.notices))],
            }
        )

    def _level(self) -> float:
        """Return the intervals' level, such that alike runs give a winner in at most 5% of sweeps.

        Of two contenders either may lead by luck, which takes 95%. Among more, the runner-up is
        itself the best of several, and 90% is enough.
        """
        rest = self.differences.from_candidate(self.order[1]).at(self.order[2:])
        return 0.9 if (rest.interval(0.9)[1] > 0).any() else 0.95

    def _standings(self) -> list[Standing]:
        behind, level = self.differences.from_candidate(self.order[0]), self._level()
        shown = {
            name: column.name
            for name, column in self.best.columns.items()
            if self.run_set.is_alike(name)
            and (
                name in self.run_set.benchmarks
                or column.role == "rank"
                or column.kind == "held_out"
            )
        }
        standings = []
        for candidate, difference in zip(self.ranked, map(behind.at, self.order), strict=True):
            own = {spelling: candidate.columns[name].name for name, spelling in shown.items()}
            table, errors = (
                candidate.table.to_columns(),
                standard_errors(candidate.posterior.curves),
            )
            standings.append(
                Standing(
                    **dict(candidate.recommended) | {"run": candidate.run},
                    axis=candidate.table.axis,
                    model=candidate.table.model,
                    difference=float(difference.mean),
                    difference_interval=difference.interval(level),
                    table={"epoch": table["epoch"]} | {n: table[c] for n, c in own.items()},
                    stderr={n: errors[c] for n, c in own.items() if c in errors},
                    floors={
                        n: floor.value
                        for n, c in own.items()
                        if (floor := candidate.table.columns[c].floor)
                    },
                )
            )
        return standings

    def limits(self) -> Iterator[Notice]:
        yield from self.run_set.warnings()
        every = [score for row in self.differences.scores for score in row]
        if assumed := dict.fromkeys(score.column.name for score in every if score.is_assumed):
            yield (
                Notice(
                    "assumed_noise",
                    f"So few checkpoints say little about the noise of {listed(assumed)}, so it is "
                    f"assumed to be {ASSUMED_ERROR:.0%} of the score or more. To measure it, add a "
                    "column NAME_stderr, or rows for several seeds.",
                )
            )

    def _notices(self, of_the_best: list[Notice]) -> Iterator[Notice]:
        """Yield each warning once, with the runs that it is about unless those are all."""
        yield from self.limits()
        runs = defaultdict(list)
        for candidate in self.ranked:
            own = [*candidate.table.notices, *candidate.posterior.assumptions()]
            for notice in dict.fromkeys(of_the_best if candidate is self.best else own):
                runs[notice].append(candidate.label)
        for notice, names in runs.items():
            is_general = notice.level == "note" or len(names) == len(self.ranked)
            yield notice if is_general else notice.about(truncated_list(names))


def _tied(standings: list[Standing]) -> list[str]:
    """List the runs that the best is not surely ahead of."""
    return [standing.label for standing in standings if standing.difference_interval[1] >= 0]


def _trades_in_words(names: list[str], gains: Array, rival: str) -> str:
    ahead, behind = (listed(np.array(names)[which], 3) for which in (gains > 0, gains < 0))
    lead = f"It is ahead of {rival} on {ahead}"
    return f"{lead}, and behind on {behind}." if behind else f"{lead}."


def choose(tables: Mapping[str, ScoreTable], selection_of: Callable[[str], Selection]) -> Selection:
    """Choose among the runs. `selection_of` gives one run's own selection."""
    if len(tables) == 1:
        return selection_of(next(iter(tables)))
    run_set = RunSet.of(tables)
    if len(run_set.candidates) > 1:
        return (verdict := Verdict(run_set)).applied_to(selection_of(verdict.best.run))
    run = run_set.candidates[0].run if run_set.candidates else next(iter(tables))
    selection = selection_of(run)
    selection.run = run
    selection.notices += run_set.warnings() if run_set.candidates else ()
    return selection
