"""Harrell's concordance index."""

import math
from typing import Any

import numpy as np

from histopick._utils.arrays import as_array
from histopick.errors import InputError

BLOCK_PAIRS = 2**22


def concordance(time: Any, event: Any, risk: Any) -> float:
    """Return the share of comparable pairs in which the higher risk had the event first.

        >>> histopick.scores.concordance(time=[2, 5, 9], event=[1, 1, 0], risk=[0.9, 0.1, 0.4])
        0.6666666666666666

    A pair is comparable if one had the event while the other was still followed without it. So two
    events at one time are not, and an event at the time of a censoring is. Equal risks count half.

    Args:
        time: Of each patient's event, or of the last follow-up.
        event: 1 for an event, and 0 where the time is censored.
        risk: Higher for an earlier event.

    Returns:
        0.5 by chance, and NaN if no pair is comparable.
    """
    columns = [as_array(values) for values in (time, event, risk)]
    if not all(
        c.ndim == 1 and c.shape == columns[0].shape and c.dtype.kind in "biuf" for c in columns
    ):
        raise InputError("time, event and risk must each hold one number for each patient.")
    time, event, risk = columns
    if np.isnan(time).any() or np.isnan(risk).any() or not np.isin(event, (0, 1)).all():
        raise InputError("time and risk must hold no NaN, and event only 0 and 1.")
    events, right, pairs = np.flatnonzero(event), 0.0, 0
    for rows in np.array_split(events[:, None], 1 + len(events) * len(time) // BLOCK_PAIRS):
        outlived = (time > time[rows]) | ((time == time[rows]) & (event == 0))
        right += (outlived & (risk < risk[rows])).sum() + (
            outlived & (risk == risk[rows])
        ).sum() / 2
        pairs += outlived.sum()
    return float(right / pairs) if pairs else math.nan
