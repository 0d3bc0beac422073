"""Whether a column of scores is in fractions or in percent."""

import numpy as np

from histopick.arrays import Array
from histopick.errors import InputError

SURELY_PERCENT = 2  # below it, a value over 1 may as well be a mistake
NEAR = 0.2  # as a share of the score


def unit_of(scores: Array, name: str, places: list[str]) -> tuple[int, str | None]:
    """What to divide by, and a warning. `places` names the rows, which are in the run's order."""
    rows = np.flatnonzero(np.isfinite(scores) & (scores != 0))  # 0 is as much one as the other
    values = scores[rows]

    def cited(position: np.intp) -> str:
        return f"{values[position]:g} ({places[rows[position]]})"

    is_small = np.abs(values) <= 1
    if is_small.all():
        return 1, None
    if np.abs(values).max() > 100 or (is_small.any() and values.max() < SURELY_PERCENT):
        return 1, (
            f"{name} runs from {cited(values.argmin())} to {cited(values.argmax())}, which is "
            "neither all fractions nor all percentages. It votes as it is; correct a wrong score, "
            "and leave a missing one empty."
        )
    if not is_small.any():
        return 100, f"{name}: values were read as percentages."
    large, small = np.argmax(values >= SURELY_PERCENT), np.flatnonzero(is_small)[-1]
    # A curve may start below 1%. It does not return there, nor leap from there a hundredfold.
    if small > large or (
        is_small.sum() > 1 and abs(100 * values[small] / values[large] - 1) < NEAR
    ):
        raise InputError(
            f"{name} jumps between fractions and percent: it has {cited(small)} and "
            f"{cited(large)}. Use one or the other, or write % after each percentage."
        )
    return 100, f"{name}: values were read as percentages, so {cited(small)} is below 1%."
