"""The one family of errors. Each message names the file or field, and the remedy."""

import errno
from typing import ClassVar

DIVERGED = (
    "Its weights have diverged, so a retry cannot help. To forget them, move the file away, and "
    "give `histopick run rewind` the last good checkpoint."
)
MORE_MEMORY = (
    "Give the worker more memory, or run fewer at once. To need less, use --profile quick, or "
    "lower the method's `tiles` or `batch` in a --config file."
)


class HistopickError(Exception):
    """Work failed for a reason that the message explains."""

    http_status: ClassVar[int] = 500
    problem_type: ClassVar[str] = "about:blank"  # as RFC 9457 has it


class InputError(HistopickError, ValueError):
    """A file, flag or request is wrong."""

    http_status = 422


class ForbiddenError(InputError):
    http_status = 403


class NotFoundError(InputError):
    http_status = 404


class NoSuchRunError(NotFoundError):
    """No run that the caller may see has that id."""

    problem_type = "/problems/no-such-run"


class ConflictError(InputError):
    http_status = 409


class LimitError(InputError):
    http_status = 413


class UnavailableError(HistopickError):
    """A server or store does not answer. The same call may work later."""

    http_status = 503


class DeviceError(HistopickError):
    """A GPU cannot compute at all, whatever the job."""


class GpuMemoryError(HistopickError):
    """It may pass, since another program may have held the memory."""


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
    if error.errno in (errno.EFBIG, errno.EROFS):  # only a write fails so
        return HistopickError(f"{place} could not be written: {error.strerror}.")
    if error.errno in (errno.EMFILE, errno.ENOMEM):
        return HistopickError(f"{error.strerror}. Raise this process's limit (ulimit).")
    return InputError(f"{place}: {error.strerror or error}. Check the path and its permissions.")


def with_cause(error: Exception) -> str:
    """Add the cause, for an operator. It may name hosts and users, so no response has it."""
    cause = str(error.__cause__ or "").strip().partition("\n")[0]
    return f"{error} {cause}" if cause not in str(error) else str(error)
