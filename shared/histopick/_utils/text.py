"""Lists and counts, for sentences."""

import re
from collections.abc import Iterable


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
