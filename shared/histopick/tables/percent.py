"""Whether a column of scores is in fractions or in percent."""

from dataclasses import replace

import numpy as np

from histopick._utils.arrays import Array
from histopick.errors import InputError
from histopick.schemas.selections import BENCHMARK_ROLES
from histopick.tables import names
from histopick.tables.table import MetricTable

SURELY_PERCENT = 2  # below it, a value over 1 may as well be a mistake
AS_PERCENTAGES = "values were read as percentages"
LEAP = (60, 160)  # the ratios of neighbours that look like a change of unit


def unit_of(
    scores: Array, name: str, places: list[str], *, is_a_share: bool
) -> tuple[int, str | None]:
    """Return what to divide by, and a warning.

    `places` names the rows, which are in the run's order.

    A score that is not known to be a share is left as it is, unless it plainly changes its unit.
    """
    rows = np.flatnonzero(np.isfinite(scores) & (scores != 0))  # 0 is as much one as the other
    values = scores[rows]

    def cited(position: np.intp) -> str:
        return f"{values[position]:g} ({places[rows[position]]})"

    def refusal(small: np.intp, large: np.intp) -> InputError:
        return InputError(
            f"{name} jumps between fractions and percent: it has {cited(small)} and "
            f"{cited(large)}. Use one or the other, or write % after each percentage."
        )

    is_small = np.abs(values) <= 1
    if is_small.all():
        return 1, None
    for n in np.flatnonzero(is_small[:-1] != is_small[1:]):
        small, large = (n, n + 1) if is_small[n] else (n + 1, n)
        is_a_leap = LEAP[0] < values[large] / values[small] < LEAP[1] and values[large] <= 100
        if is_a_leap and (small > large or _is_level_as_fractions(values[:large])):
            raise refusal(small, large)
    if not is_a_share:
        return 1, None
    if np.abs(values).max() > 100 or (is_small.any() and values.max() < SURELY_PERCENT):
        raise InputError(
            f"{name} runs from {cited(values.argmin())} to {cited(values.argmax())}, which is "
            "neither all fractions nor all percentages. Correct a wrong score, leave a missing one "
            "empty, or leave the column out with --ignore."
        )
    if not is_small.any():
        return 100, f"{name}: {AS_PERCENTAGES}."
    # A curve may start below 1%, but does not return there.
    large, small = np.argmax(values >= SURELY_PERCENT), np.flatnonzero(is_small)[-1]
    if small > large:
        raise refusal(small, large)
    return 100, f"{name}: {AS_PERCENTAGES}, so {cited(small)} is below 1%."


def _is_level_as_fractions(start: Array) -> bool:
    """Tell fractions from a curve that climbs from below 1%, which multiplies at each score."""
    return len(start) > 1 and start[-1] > 0.3 and start[-2] > 0.6 * start[-1]


def in_fractions(table: MetricTable) -> MetricTable:
    """Convert a table to fractions, to set it beside others.

    What a training loop reported, or had no vote, is as written.
    """
    columns, warnings = dict(table.columns), [*table.warnings]
    for name, column in table.columns.items():
        values = np.abs(column.values[column.known])
        is_a_score = column.role in BENCHMARK_ROLES or names.is_held_out(name)
        if (
            is_a_score
            and len(values)
            and names.is_a_share(name)
            and not column.protocol
            and SURELY_PERCENT <= values.max() <= 100
        ):
            parts = {part: getattr(column, part) for part in ("values", "stderr", "paired")}
            columns[name] = replace(
                column,
                replicates={label: own / 100 for label, own in column.replicates.items()},
                **{part: own / 100 for part, own in parts.items() if own is not None},
            )
            warnings.append(f"{name}: {AS_PERCENTAGES}.")
    return replace(table, columns=columns, warnings=warnings)
