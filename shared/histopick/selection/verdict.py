"""Which of several runs to use, and which of its checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from histopick.arrays import Array
from histopick.schemas.selections import Selection, Standing
from histopick.schemas.suites import HELD_OUT
from histopick.selection.differences import ASSUMED_ERROR, Differences
from histopick.selection.entrants import Entrant, Field
from histopick.selection.selecting import standard_errors
from histopick.tables.table import MetricTable
from histopick.text import listed, truncated_list


class Verdict:
    def __init__(self, field: Field) -> None:
        self.field, self.differences = field, Differences(field, smoothed=True)
        self.order = np.argsort(-self.differences.means, kind="stable")
        self.ranked: list[Entrant] = [field.entrants[n] for n in self.order]

    @property
    def best(self) -> Entrant:
        return self.ranked[0]

    def applied_to(self, selection: Selection) -> Selection:
        """`selection` is the best run's own."""
        assert selection.recommended
        standings, rival = self._standings(), self.ranked[1]
        low, high = (-end for end in reversed(standings[1].difference_interval))
        ahead, behind = (self.differences.values[:, n] for n in self.order[:2])
        names = [self.best.columns[name].name for name in self.field.benchmarks]
        is_clear = all(standing.difference_interval[1] < 0 for standing in standings[1:])
        changes = {
            "run": self.best.run,
            "verdict": "clear" if is_clear else "likely",
            "gain": -standings[1].difference,
            "interval": (low, high),
            "trades": dict(zip(names, (ahead - behind).tolist(), strict=True)),
            "reason": _trades_in_words(names, ahead - behind, rival.run)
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
                "warnings": [*dict.fromkeys(self._warnings(selection.warnings))],
            }
        )

    def _level(self) -> float:
        """Of the intervals, such that alike runs give a winner in at most 5% of sweeps.

        Of two contenders either may lead by luck, which takes 95%. Among more, the runner-up is
        itself the best of several, and 90% is enough.
        """
        rest = self.differences.from_entrant(self.order[1], 0.9)[self.order[2:]]
        return 0.9 if (rest[:, 2] > 0).any() else 0.95

    def _standings(self) -> list[Standing]:
        behind = self.differences.from_entrant(self.order[0], self._level())
        shown = {
            name: column.name
            for name, column in self.best.columns.items()
            if self.field.is_alike(name)
            and (
                name in self.field.benchmarks or column.role == "rank" or name.startswith(HELD_OUT)
            )
        }
        standings = []
        for entrant, (difference, low, high) in zip(self.ranked, behind[self.order], strict=True):
            own = {spelling: entrant.columns[name].name for name, spelling in shown.items()}
            table, errors = entrant.table.to_columns(), standard_errors(entrant.posterior.curves)
            standings.append(
                Standing(
                    **dict(entrant.recommended) | {"run": entrant.run},
                    axis=entrant.table.axis,
                    difference=difference,
                    difference_interval=(low, high),
                    table={"epoch": table["epoch"]} | {n: table[c] for n, c in own.items()},
                    stderr={n: errors[c] for n, c in own.items() if c in errors},
                )
            )
        return standings

    def limits(self) -> Iterator[str]:
        yield from self.field.warnings()
        every = [score for row in self.differences.scores for score in row]
        if assumed := dict.fromkeys(score.column.name for score in every if score.is_assumed):
            yield (
                f"So few checkpoints say little about the noise of {listed(assumed)}, so it is "
                f"assumed to be {ASSUMED_ERROR:.0%} of the score or more. To measure it, add a "
                "column NAME_stderr, or rows for several seeds."
            )

    def _warnings(self, of_the_best: list[str]) -> Iterator[str]:
        yield from self.limits()
        runs = defaultdict(list)
        for entrant in self.ranked:
            own = [*entrant.table.warnings, *entrant.posterior.assumptions()]
            for warning in dict.fromkeys(of_the_best if entrant is self.best else own):
                runs[warning].append(entrant.run)
        for warning, names in runs.items():
            yield (
                warning if len(names) == len(self.ranked) else f"{truncated_list(names)}: {warning}"
            )


def _tied(standings: list[Standing]) -> list[str]:
    """Those that the best is not surely ahead of."""
    return [str(standing.run) for standing in standings if standing.difference_interval[1] >= 0]


def _trades_in_words(names: list[str], gains: Array, rival: str) -> str:
    ahead, behind = (listed(np.array(names)[which], 3) for which in (gains > 0, gains < 0))
    return f"It is ahead of {rival} on {ahead}" + f", and behind on {behind}" * bool(behind) + "."


def choose(
    tables: Mapping[str, MetricTable], selection_of: Callable[[str], Selection]
) -> Selection:
    """`selection_of` gives one run's own."""
    if len(tables) == 1:
        return selection_of(next(iter(tables)))
    field = Field.of(tables)
    if len(field.entrants) > 1:
        return (verdict := Verdict(field)).applied_to(selection_of(verdict.best.run))
    run = field.entrants[0].run if field.entrants else next(iter(tables))
    selection = selection_of(run)
    selection.run = run
    selection.warnings += field.warnings() if field.entrants else ()
    return selection
