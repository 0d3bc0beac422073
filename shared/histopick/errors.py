"""The one family of errors. Each message names the file or field, and the remedy."""

import errno
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar


class HistopickError(Exception):
    """Work failed for a reason that the message explains."""

    http_status: ClassVar[int] = 500


class InputError(HistopickError, ValueError):
    """A file, flag or request is wrong."""

    http_status = 422


class ForbiddenError(InputError):
    http_status = 403


class NotFoundError(InputError):
    http_status = 404


class ConflictError(InputError):
    http_status = 409


class LimitError(InputError):
    http_status = 413


class UnavailableError(HistopickError):
    """A server or store does not answer. The same call may work later."""

    http_status = 503


class DamagedError(HistopickError):
    """A store has lost a file, or holds another under its digest."""


class DiskFullError(HistopickError):
    http_status = 507

    @classmethod
    def at(cls, place: object) -> "DiskFullError":
        return cls(
            f"No space left for {place}. Free some, or point HISTOPICK_HOME at a larger disk, "
            "and run the command again: finished work is kept."
        )


def from_os_error(error: OSError, place: object = None) -> HistopickError:
    place = place or error.filename or "a file"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError.at(place)
    if error.errno in (errno.EMFILE, errno.ENOMEM):
        return HistopickError(f"{error.strerror}. Raise this process's limit (ulimit).")
    return InputError(f"{place}: {error.strerror or error}. Check the path and its permissions.")


def with_cause(error: Exception) -> str:
    """For an operator. A driver's words may name hosts and users, so no response has them."""
    cause = str(error.__cause__ or "").strip().partition("\n")[0]
    return f"{error} {cause}" if cause not in str(error) else str(error)


def describe_invalid(problems: Iterable[Mapping[str, Any]]) -> str:
    """One line from pydantic's list of validation errors."""
    lines = []
    for problem in problems:
        field = ".".join(str(part) for part in problem["loc"] if part not in ("body", "[key]"))
        unknown = problem["type"] == "extra_forbidden"
        message = "no such field; check its spelling" if unknown else problem["msg"]
        message = message.removeprefix("Value error, ")
        lines.append(f"{field}: {message}" if field else message)
    return some(lines, separator="; ")


def some(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items of a list that may be long, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest


def listed(items: Iterable[object], most: int = 5) -> str:
    """The same, with `and` before the last."""
    *first, last = [str(item) for item in items] or [""]
    if len(first) >= most:
        return some([*first, last], most)
    return f"{', '.join(first)} and {last}" if first else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
