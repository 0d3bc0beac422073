"""Figures as people read them, in a terminal or on a page."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import groupby

from histopick._utils.text import truncated_list
from histopick.schemas.selections import Estimate, Recommendation, Selection, StoppedJob

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}"}  # which the end of a row would take for its own
    | {"α": r"$\alpha$", "λ": r"$\lambda$", "τ": r"$\tau$", "μ": r"$\mu$", "β": r"$\beta$"}
)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:#.4g}".rstrip(".") if abs(value) < 1e4 else f"{value:.0f}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def ranges(chosen: Collection[int], among: Iterable[object], most: int = 4) -> str:
    """Write epochs that are neighbours in a run as ranges, such as `5 to 20, 35`."""
    groups = [
        list(group) for is_chosen, group in groupby(among, {*chosen}.__contains__) if is_chosen
    ]
    return truncated_list(
        (f"{g[0]} to {g[-1]}" if len(g) > 2 else truncated_list(g) for g in groups), most
    )


def markdown(text: object) -> str:
    """Put text on one line, with nothing that Markdown or HTML would act on."""
    return re.sub(r"([\\`*\[\]<>|&~$#]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(text).split()))


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(map(markdown, line))} |\n" for line in lines)


def latex(text: object) -> str:
    """Put text on one line, with nothing that LaTeX would act on."""
    return " ".join(str(text).split()).translate(_LATEX)


def latex_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Write a LaTeX table that needs no package."""
    top, *body = (
        " & ".join(re.sub(r"(?<![\w-])-(?=\d+\.\d)", "$-$", latex(cell)) for cell in line) + r" \\"
        for line in (header, *rows)
    )
    start = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join([start, r"\hline", top, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def pick_title(name: str) -> str:
    return name.replace("_", "-").capitalize()


def signed(gain: float) -> str:
    return f"{gain:+.4f}" if abs(gain) >= 5e-5 or not gain else f"{gain:+.1e}"


def headline(selection: Selection, recommended: Recommendation) -> str:
    run = f" of {recommended.run}" if recommended.run else ""
    file = f" ({recommended.file})" if recommended.file else ""
    return f"Use {selection.axis} {recommended.epoch}{run}{file}"


def among_runs(selection: Selection, recommended: Recommendation) -> str:
    rival, (low, high) = selection.runs[1].run, recommended.interval
    lead = (
        f"{signed(recommended.gain)} in mean score, with a paired interval of {signed(low)} to "
        f"{signed(high)}."
    )
    if recommended.verdict == "clear":
        best = f"It is clearly the best of {len(selection.runs)} runs."
        return f"{best} Over {rival}: {lead} {recommended.reason}"
    tie = f"There is no clear winner: {recommended.reason}"
    return f"{tie} The expected lead over {rival} is {lead}"


def estimate(of: Estimate | None, form: str = ".3f") -> str:
    if of is None:
        return "-"
    return f"{of.value:{form}}" + (
        "" if of.low is None else f" [{of.low:{form}}, {of.high:{form}}]"
    )


def on_averages(selection: Selection) -> Iterator[str]:
    places = {"last": "the last", "around": "around the recommended one"}
    for average in selection.averages:
        which = ", ".join(
            [f"{len(average.epochs)} checkpoints", *map(places.__getitem__, average.of)]
        )
        gain, low, high = average.gain.value, average.gain.low or 0, average.gain.high or 0
        how = "better" if low > 0 else "worse" if high < 0 else "not clearly different"
        yield (
            f"The average {average.source} ({which}) is {how}: {signed(gain)} in mean score, "
            f"with a paired 95% interval of {signed(low)} to {signed(high)}."
        )


def on_stopped(stopped: Sequence[StoppedJob], axis: str) -> str:
    by_state = {
        words: sorted({job.epoch for job in stopped if job.state == state})
        for state, words in (("failed", "failed"), ("cancelled", "was cancelled"))
    }
    parts = (
        f"{words} at {axis} {truncated_list(own, 10)}" for words, own in by_state.items() if own
    )
    return f"Scoring {' and '.join(parts)}."


def grounds(selection: Selection, recommended: Recommendation) -> list[str]:
    """Say how much a recommendation gains, how surely, why, and what ties with it."""
    if selection.runs and recommended is selection.recommended:
        within, *rest = grounds(selection, selection.runs[0])
        return [among_runs(selection, recommended), f"Within that run: {within}", *rest]
    axis, (low, high) = selection.axis, recommended.interval
    gain = (
        f"over {axis} {recommended.final_epoch}: {signed(recommended.gain)} in mean score, "
        f"with a 90% interval of {signed(low)} to {signed(high)}."
    )
    is_last = recommended.epoch == selection.table["epoch"][-1]
    verdicts = {
        "clear": f"A clear gain {gain}",
        "likely": f"A likely gain, though not a proven one, {gain}",
        "keep_final": f"It is the last {'' if is_last else 'scored '}checkpoint.",
    }
    sentences = [f"{verdicts[recommended.verdict]} {recommended.reason}"]
    if recommended.is_lost and not recommended.file:
        sentences.insert(0, "But its file has gone or changed, and histopick has no copy of it.")
    if rivals := [epoch for epoch in recommended.tied if epoch != recommended.epoch]:
        sentences.append(f"Tied with it: {axis} {ranges(rivals, selection.table['epoch'], 8)}.")
    if selection.branch not in (None, "model", "features"):
        sentences.append(f"The scores are of its {selection.branch}.")
    for name, sites in recommended.sites.items():
        sign = -1 if selection.directions.get(name) == "lower" else 1
        known = sorted(
            (sign * score, site, score) for site, score in sites.items() if score is not None
        )
        each = [f"{number(score)} at {site}" for _, site, score in known]
        unscored = [site for site, score in sites.items() if score is None]
        if each:
            sentences.append(f"{name} by site, worst first: {truncated_list(each, 8)}.")
        if unscored:
            sentences.append(
                f"{name} has no score at {truncated_list(unscored)}, with too few test items "
                "there. More `repeats`, or `unseen_sites`, would test more."
            )
    remarks = recommended.conflict, recommended.collapse, recommended.versus_paper
    return [*sentences, *filter(None, remarks)]


def standings(selection: Selection) -> tuple[list[str], list[list[str]]]:
    """Return the header, and a row for each of several runs with its recommendation's measured
    scores.
    """
    names = [name for name in selection.runs[0].table if selection.columns.get(name) != "rank"][1:]
    axes = " or ".join(sorted({standing.axis for standing in selection.runs}))
    rows: list[list[str]] = []
    for standing in selection.runs:
        row, (low, high) = (
            standing.table["epoch"].index(standing.epoch),
            standing.difference_interval,
        )
        behind = f"{signed(standing.difference)} [{signed(low)}, {signed(high)}]" if rows else "-"
        scores = (number(standing.table[name][row]) for name in names)
        rows.append([str(standing.run), str(standing.epoch), *scores, behind])
    return ["run", axes, *names, "from the best"], rows
