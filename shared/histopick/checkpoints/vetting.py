"""Whether a user's file may still be named as that of its checkpoint."""

from contextlib import suppress

from pydantic import BaseModel

from histopick._utils.files import Memo, state_of
from histopick.errors import HistopickError, InputError
from histopick.schemas.readings import Location, Reading


class _Verdict(BaseModel):
    is_same: bool


def staleness(
    place: Location, weights: str | None, reading: Reading | None, version: int, memo: Memo
) -> str | None:
    """Say why the file does not hold those weights, if so.

    `chmod` or a move changes its state too, so a changed file is read, once for each state.
    """
    why = place.staleness()
    if not (weights and reading and place.condition() == "changed"):
        return why
    with suppress(HistopickError, OSError):
        key = ["holds", weights, state_of(place.files())]
        known = memo.get(key, _Verdict) or _read(place, weights, reading, version)
        why = None if known.is_same else why
        memo.put(key, known)
    return why


def _read(place: Location, weights: str, reading: Reading, version: int) -> _Verdict:
    from histopick.checkpoints.opening import open_in_place  # brings torch

    try:
        open_in_place(place, weights, reading, version)
    except InputError:
        return _Verdict(is_same=False)
    return _Verdict(is_same=True)
