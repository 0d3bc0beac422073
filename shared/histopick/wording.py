"""Figures as people read them, in a terminal or on a page."""

import re
from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta
from itertools import groupby

from histopick.schemas.selections import Recommendation, Selection
from histopick.text import truncated_list


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:#.4g}".rstrip(".") if abs(value) < 1e4 else f"{value:.0f}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def ranges(chosen: Collection[int], among: Iterable[object], most: int = 4) -> str:
    """Such as `5 to 20, 35`, for epochs that are neighbours in a run."""
    groups = [
        list(group) for is_chosen, group in groupby(among, {*chosen}.__contains__) if is_chosen
    ]
    return truncated_list(
        (f"{g[0]} to {g[-1]}" if len(g) > 2 else truncated_list(g) for g in groups), most
    )


def markdown(text: object) -> str:
    """On one line, and with nothing that Markdown or HTML would act on."""
    return re.sub(r"([\\`*\[\]<>|&~$#]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(text).split()))


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(map(markdown, line))} |\n" for line in lines)


def pick_title(name: str) -> str:
    return name.replace("_", "-").capitalize()


def signed(gain: float) -> str:
    return f"{gain:+.4f}" if abs(gain) >= 5e-5 or not gain else f"{gain:+.1e}"


def grounds(selection: Selection, recommended: Recommendation) -> list[str]:
    """How much a recommendation gains, how surely, why, and what ties with it."""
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
        each = [f"{site} {number(score)}" for _, site, score in known]
        unscored = [site for site, score in sites.items() if score is None]
        sentences += [f"{name} by site, worst first: {truncated_list(each, 8)}."] * bool(each)
        sentences += [f"{name} has no score at {truncated_list(unscored)}."] * bool(unscored)
    remarks = recommended.conflict, recommended.collapse, recommended.versus_paper
    return [*sentences, *filter(None, remarks)]
