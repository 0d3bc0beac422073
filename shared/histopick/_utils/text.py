"""Lists and counts, for sentences."""

import re
from collections.abc import Iterable


def truncated_list(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items of a list that may be long, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest


def listed(items: Iterable[object], most: int = 5) -> str:
    """The same, with `and` before the last."""
    *first, last = [str(item) for item in items] or [""]
    if len(first) >= most:
        return truncated_list([*first, last], most)
    return f"{', '.join(first)} and {last}" if first else last


def printable(text: str) -> str:
    """Without what a database or an encoding would refuse."""
    return re.sub(r"[\x00-\x1f\ud800-\udfff]", "?", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
