"""All that is said about a selection. The terminal, pages, notebooks and cards only format it."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from histopick._utils.text import counted, listed, number, ranges, signed, truncated_list
from histopick.schemas.common import Axis, Position
from histopick.schemas.explanations import Explanation
from histopick.schemas.selections import Average, Estimate, Recommendation, Selection, StoppedJob
from histopick.selection.dual_metric import TIE

MOST_CAUSES = 2
OF_QUALITIES = (
    "Signal is the standard deviation of the true curve over the later three quarters of the run, "
    "and noise that of one score about it. A detectable gap would show four times in five."
)
OF_LOSSES = (
    "A change is in the share of items that are right, or in their mean score. The paired 95% "
    "intervals allow for how many classes and sites were looked at."
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Nomination(NamedTuple):
    pick: str  # empty below the first row of a pick
    epoch: int
    score: str
    outcome: str
    nominators: str


@dataclass(frozen=True)
class Summary:
    selection: Selection

    @property
    def facts(self) -> list[str]:
        own = self.selection
        facts = [
            "a reference model" if own.model else counted(len(own.table["epoch"]), "checkpoint"),
            own.profile and f"{own.profile} profile",
            own.branch and f"scores of the {own.branch}",
            "picked from smoothed curves" if own.smooth else None,
        ]
        return [*filter(None, facts)]

    @property
    def headline(self) -> str:
        if not (best := self.selection.recommended):
            return "No checkpoint has a benchmark score yet"
        if self.selection.model and not best.run:
            return f"{self.selection.model} is a single model, so there is nothing to choose"
        return f"Use {self._chosen(best)}{f' ({best.file})' if self.file else ''}"

    @property
    def file(self) -> str | None:
        """Give the recommended checkpoint's file, unless that is a model's own name."""
        own = self.selection
        return own.recommended.file if own.recommended and not own.model else None

    @property
    def verdict(self) -> str | None:
        """Say which of several runs to use and how surely, with no figure."""
        own, best = self.selection, self.selection.recommended
        return f"Use {self._chosen(best)}. {_among_runs(own, best)}" if best else None

    @property
    def grounds(self) -> list[str]:
        """Say how much the recommendation gains, how surely, why, and what ties with it."""
        own, best = self.selection, self.selection.recommended
        if not best:
            return []
        among = [f"{_among_runs(own, best)} {_lead(own, best)}"] if own.runs else []
        if own.model:
            return [*among, *_by_site(own, best)]
        within, *rest = _within_a_run(own, own.runs[0] if own.runs else best)
        grounds = [*among, f"Within that run: {within}"] if among else [within]
        gains = [] if among else _gains(own, best)
        return [*grounds, *rest, *gains, *findings(own.explanation), *_models(own)]

    def _chosen(self, best: Recommendation) -> str:
        own = self.selection
        return own.subject(best.epoch) + (f" of {best.run}" if best.run and not own.model else "")

    @property
    def alarm(self) -> str | None:
        """Give what must be read before the recommendation, if anything."""
        return own.alarm if (own := self.selection.explanation) else None

    @property
    def so_far(self) -> str | None:
        """Give the recommendation in one line, for while scores are still coming."""
        own = self.selection
        if not (best := own.recommended) or len(scored := _scored(own)) < 2:
            return None
        low, high = map(signed, best.interval)
        gain = f"{signed(best.gain)} over the last, with a 90% interval of {low} to {high}"
        return (
            f"So far, from {len(scored)} of {len(own.table['epoch'])} checkpoints: "
            f"{own.at(best.epoch)}, {'the last' if best.verdict == 'keep_final' else gain}."
        )

    @property
    def work(self) -> str | None:
        if (done := self.selection.work) is None:
            return None
        return (
            f"Measured {done.measured:,} of {counted(done.checkpoints, 'checkpoint')}, with "
            f"{done.share:.1%} of the forward passes of a full evaluation."
        )

    @property
    def advice(self) -> str:
        return (
            "You can stop training" if self.selection.advice.stop else "No advice to stop training"
        )

    @property
    def stopped(self) -> str | None:
        own = self.selection
        return on_stopped(own.stopped, own.axis) if own.stopped else None

    @property
    def roles(self) -> dict[str, str]:
        """Name the columns that have each role, and those in which lower is better."""
        roles = self.selection.metrics()
        groups = {
            "No vote" if role == "ignored" else role.capitalize(): [
                name for name in roles if roles[name] == role
            ]
            for role in ("rank", "classification", "segmentation", "other", "ignored")
        }
        directions = self.selection.directions
        groups["Lower is better"] = [
            n for n in self.selection.voters() if directions.get(n) == "lower"
        ]
        return {title: ", ".join(names) for title, names in groups.items() if names}

    @property
    def left_out(self) -> list[str]:
        """Say which checkpoints the paper's picks could not take, and why."""
        own, by_cause = self.selection, defaultdict(list)
        for exclusion in own.excluded:
            by_cause[", ".join(exclusion.picks), exclusion.reason].append(exclusion.epoch)
        return [
            f"Left out of {picks}: {own.axis} {ranges(epochs, own.table['epoch'], 10)}: {reason}."
            for (picks, reason), epochs in by_cause.items()
        ]

    @property
    def gaps(self) -> list[str]:
        own = self.selection
        return [
            f"Not fully scored: {own.axis} {ranges(epochs, own.table['epoch'], 10)} ({cause})."
            for cause, epochs in own.gaps.items()
        ]

    def scores(self, names: Sequence[str]) -> Table:
        """Return a row for each checkpoint."""
        own = self.selection
        heads = [own.model] if own.model else map(str, own.table["epoch"])
        rows = zip(heads, *(map(number, own.table[n]) for n in names), strict=True)
        header = ["model" if own.model else own.axis, *map(own.title, names)]
        return Table(header, [*map(list, rows)])

    @property
    def choices(self) -> Table:
        """Return a column for each choice and the final checkpoint, and a row for each metric."""
        own = self.selection
        if own.model:
            return self.scores(own.voters() + own.held_out())
        chosen: dict[str, int] = {name: choice.epoch for name, choice in own.choices().items()}
        chosen |= {"final": own.recommended.final_epoch} if own.recommended else {}
        rows = [
            [own.title(name), *(number(own.value(name, epoch)) for epoch in chosen.values())]
            for name in own.voters() + own.held_out()
        ]
        return Table(["", *chosen], [[own.axis, *map(str, chosen.values())], *rows])

    @property
    def nominations(self) -> Iterator[Nomination]:
        """Yield the candidates of each of the paper's picks, the winner first."""
        for name, pick in self.selection.picks.items():
            for place, candidate in enumerate(candidates := pick.candidates if pick else []):
                ranks = defaultdict(list)
                for benchmark, rank in candidate.pairs:
                    ranks[benchmark].append(rank)
                behind = candidates[0].score - candidate.score
                outcome = "Tied, but later" if behind < TIE else f"{behind:.3f} behind"
                yield Nomination(
                    "" if place else name,
                    candidate.epoch,
                    f"{candidate.score:.3f}",
                    outcome if place else "Won",
                    "; ".join(f"{b} with {', '.join(own)}" for b, own in ranks.items()),
                )

    @property
    def standings(self) -> Table:
        """Return a row for each of several runs, with its recommendation's measured scores."""
        runs, roles = self.selection.runs, self.selection.columns
        names = [name for name in runs[0].table if roles.get(name) != "rank"][1:]
        rows: list[list[str]] = []
        for standing in runs:
            row, (low, high) = (
                standing.table["epoch"].index(standing.epoch),
                standing.difference_interval,
            )
            behind = (
                f"{signed(standing.difference)} [{signed(low)}, {signed(high)}]" if rows else "-"
            )
            scores = (number(standing.table[name][row]) for name in names)
            rows.append(
                [standing.label, "-" if standing.model else str(standing.epoch), *scores, behind]
            )
        axes = " or ".join(sorted({standing.axis for standing in runs if not standing.model}))
        titles = map(self.selection.title, names)
        return Table(["run", axes or "-", *titles, "smoothed, from the best"], rows)


def findings(explanation: Explanation | None) -> list[str]:
    """Say which benchmarks can be believed, and what has lost the most."""
    if explanation is None:
        return []
    verdicts = {name: quality.verdict for name, quality in explanation.benchmarks.items()}
    causes = {"noise": "within its noise", "saturated": "at its ceiling"}
    able = listed((name for name in verdicts if verdicts[name] == "informative"), 3)
    unable = listed((f"{name} ({causes[v]})" for name, v in verdicts.items() if v in causes), 3)
    tells, hint = "tell the later checkpoints apart", "`histopick explain` says what would help."
    if able and unable:
        belief = f"{able} can {tells}. That is not shown for {unable}. {hint}"
    elif unable:
        belief = f"No benchmark is shown to {tells}: {unable}. {hint}"
    else:
        belief = able and f"{able} can {tells}."
    return [*filter(None, [belief]), *explanation.losses.sentences[:2]]


def qualities(explanation: Explanation) -> Table:
    """Return a row for each benchmark, with its signal, its noise and its floor."""
    above = {True: "yes", False: "no", None: "-"}
    rows = [
        [
            name,
            own.verdict.replace("_", " "),
            *(
                "-" if x is None else f"{x:#.2g}".rstrip(".")
                for x in (own.signal, own.noise, own.detectable)
            ),
            number(own.random_weights),
            above[own.above_random],
        ]
        for name, own in explanation.benchmarks.items()
    ]
    header = [
        "benchmark",
        "verdict",
        "signal",
        "noise",
        "detectable",
        "random weights",
        "surely above",
    ]
    shown = len(header) if explanation.floors() else -2
    return Table(header[:shown], [row[:shown] for row in rows])


def remedies(explanation: Explanation) -> list[str]:
    by_text = defaultdict(list)
    for name, quality in explanation.benchmarks.items():
        if quality.remedy:
            by_text[quality.remedy.text].append(name)
    return [f"{listed(names)}: {text}" for text, names in by_text.items()]


def what_changed(explanation: Explanation) -> list[str]:
    since = Position(explanation.axis, explanation.epoch)
    if explanation.epoch == explanation.final_epoch:
        return explanation.changes or [f"The recommended {since} is the last."]
    return explanation.changes or [f"No single benchmark has surely got worse since {since}."]


def lost_parts(explanation: Explanation) -> Table:
    """Return a row for each class and site that has surely lost."""
    rows = [
        [loss.benchmark, f"{loss.kind} {loss.name}", f"{loss.items:,}", estimate(change, "+")]
        for loss in explanation.losses.parts
        for change in [Estimate(value=loss.change, low=loss.interval[0], high=loss.interval[1])]
    ]
    return Table(["benchmark", "part", "test items", "change"], rows)


def pick_title(name: str) -> str:
    return name.replace("_", "-").capitalize()


def estimate(of: Estimate | None, sign: str = "") -> str:
    """Format an estimate to three places, or to more if it would else keep under two digits."""
    if of is None:
        return "-"
    size = max(abs(each or 0) for each in (of.value, of.low, of.high))
    form = f"{sign}z.{min(8, max(3, 1 - math.floor(math.log10(size or 1))))}f"
    return f"{of.value:{form}}" + (
        "" if of.low is None else f" [{of.low:{form}}, {of.high:{form}}]"
    )


def on_stopped(stopped: Sequence[StoppedJob], axis: Axis) -> str:
    by_state = {
        words: sorted({job.epoch for job in stopped if job.state == state})
        for state, words in (("failed", "failed"), ("cancelled", "was cancelled"))
    }
    parts = (
        f"{words} at {axis} {truncated_list(own, 10)}" for words, own in by_state.items() if own
    )
    causes = [*dict.fromkeys(job.error for job in stopped if job.error)][:MOST_CAUSES]
    return " ".join([f"Scoring {' and '.join(parts)}.", *causes])


def _among_runs(selection: Selection, recommended: Recommendation) -> str:
    if recommended.verdict == "clear":
        return f"It is clearly the best of {len(selection.runs)} runs. {recommended.reason}"
    return f"There is no clear winner: {recommended.reason}"


def _lead(selection: Selection, recommended: Recommendation) -> str:
    low, high = map(signed, recommended.interval)
    return (
        f"On the smoothed curves, its lead over {selection.runs[1].label} is "
        f"{signed(recommended.gain)} in mean score, with a paired interval of {low} to {high}."
    )


def _within_a_run(selection: Selection, best: Recommendation) -> Iterator[str]:
    epochs, (low, high) = selection.table["epoch"], best.interval
    gain = (
        f"over {selection.at(best.final_epoch)}: {signed(best.gain)} in mean score, "
        f"with a 90% interval of {signed(low)} to {signed(high)}."
    )
    verdicts = {
        "clear": f"A clear gain {gain}",
        "likely": f"A likely gain, though not a proven one, {gain}",
        "keep_final": f"It is the last {'' if best.epoch == epochs[-1] else 'scored '}checkpoint.",
    }
    if best.is_lost and not best.file:
        yield "But its file has gone or changed, and histopick has no copy of it."
    yield f"{verdicts[best.verdict]} {best.reason}"
    if rivals := [epoch for epoch in best.tied if epoch != best.epoch]:
        yield f"Tied with it: {selection.axis} {ranges(rivals, epochs, 8)}."
    if selection.branch not in (None, "model", "features"):
        yield f"The scores are of its {selection.branch}."
    yield from _by_site(selection, best)
    yield from filter(None, [best.conflict, best.collapse, best.versus_paper])


def _by_site(selection: Selection, best: Recommendation) -> Iterator[str]:
    for name, sites in best.sites.items():
        sign = -1 if selection.directions.get(name) == "lower" else 1
        known = sorted((sign * s, site, s) for site, s in sites.items() if s is not None)
        if each := [f"{number(score)} at {site}" for _, site, score in known]:
            yield f"{name} by site, worst first: {truncated_list(each, 8)}."
        if unscored := [site for site, score in sites.items() if score is None]:
            yield (
                f"{name} has no score at {truncated_list(unscored)}, with too few test items "
                "there. More `repeats`, or `unseen_sites`, would test more."
            )


def _gains(selection: Selection, best: Recommendation) -> Iterator[str]:
    if best.verdict == "keep_final":
        return
    expected = {name: selection.as_change(name, gain) for name, gain in best.trades.items()}
    measured = {n: selection.change(n, best.epoch, best.final_epoch) for n in selection.held_out()}
    for title, changes in (
        ("Expected changes", expected),
        ("Measured change on tasks that had no vote", measured),
    ):
        if known := [
            f"{selection.title(n)} {signed(c)}" for n, c in changes.items() if c is not None
        ]:
            yield f"{title}: {', '.join(known)}."


def _models(selection: Selection) -> Iterator[str]:
    places = {"last": "the last", "around": "around the recommended one"}
    for model in selection.models():
        subject = model.source
        if isinstance(model, Average):
            which = [f"{len(model.epochs)} checkpoints", *map(places.__getitem__, model.of)]
            subject = f"The average {subject} ({', '.join(which)})"
        gain, low, high = model.gain.value, model.gain.low or 0, model.gain.high or 0
        how = "better" if low > 0 else "worse" if high < 0 else "not clearly different"
        sentences = [
            f"{subject} is {how}: {signed(gain)} in mean score, "
            f"with a paired 95% interval of {signed(low)} to {signed(high)}."
        ]
        if model.lacking:
            sentences.append(f"That leaves out {listed(model.lacking)}, which it lacks.")
        if model.is_stale:
            command = shlex.join(["histopick", "compare", str(selection.run), model.source])
            sentences.append(f"To score it again: {command}")
        yield " ".join(sentences)


def _scored(selection: Selection) -> list[int]:
    """List the epochs that have every benchmark of the recommendation."""
    names = selection.recommended.trades if selection.recommended else ()
    rows = zip(*(selection.table[name] for name in ("epoch", *names)), strict=True)
    return [row[0] for row in rows if None not in row]
