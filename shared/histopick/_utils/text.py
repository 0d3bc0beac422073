"""Lists and counts, for sentences."""

import re
from collections.abc import Collection, Iterable
from datetime import timedelta
from itertools import groupby


def truncated_list(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """Return the first few items of a list that may be long, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest


def listed(items: Iterable[object], most: int = 5) -> str:
    """Do as `truncated_list`, with `and` before the last item."""
    *first, last = [str(item) for item in items] or [""]
    if len(first) >= most:
        return truncated_list([*first, last], most)
    return f"{', '.join(first)} and {last}" if first else last


def printable(text: str) -> str:
    """Return the text without what a database or an encoding would refuse."""
    return re.sub(r"[\x00-\x1f\ud800-\udfff]", "?", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:z#.4g}".rstrip(".") if abs(value) < 1e4 else f"{value:.0f}"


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


def signed(gain: float) -> str:
    return f"{gain:+z.4f}" if abs(gain) >= 5e-5 or not gain else f"{gain:+.1e}"
