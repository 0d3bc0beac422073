"""Patho-Bench's probe of outcomes: a penalised Cox model on the mean of each patient's tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat

from histopick.methods.components import principal_components
from histopick.methods.cox import PartialLikelihood
from histopick.plugins import (
    Chart,
    InputError,
    Method,
    Outcome,
    Predictions,
    SplitSettings,
    Task,
    concordance,
    numbers,
    repeated_splits,
    score,
)

if TYPE_CHECKING:
    from histopick._utils.arrays import Array
    from histopick.datasets.splits import Partition
    from histopick.schemas.datasets import Index

LEAST_EVENTS, ENOUGH_EVENTS, TESTED_EVENTS = 5, 50, 10
MOST_PATIENTS = 10_000  # a fit holds a number for each pair
EVENT_WORDS = {
    **dict.fromkeys(("true", "yes", "dead", "deceased", "1:deceased"), "1"),
    **dict.fromkeys(("false", "no", "alive", "living", "censored", "0:living"), "0"),
}
UNKNOWN = ("[not available]", "[not applicable]", "not reported", "unknown", "'--")  # as in TCGA


class SurvivalSettings(SplitSettings):
    components: Annotated[int, Field(ge=1, le=4096)] = 256
    strengths: Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=100)] = (
        1e-1,
        1,
        1e1,
        1e2,
    )


class Patients(NamedTuple):
    items: list[Array]  # the tiles or slides of each
    time: Array
    event: Array
    rows: Index  # one for each
    left_out: int


def evaluate(task: Task, settings: SurvivalSettings) -> Outcome:
    features, index = task.class_tokens(settings.tiles), task.index(settings.tiles)
    patients, tiles = patients_of(index), task.tile_counts(settings.tiles)
    means = np.array(
        [np.average(features[own], axis=0, weights=tiles[own]) for own in patients.items]
    )
    firsts, repeats = np.array([own[0] for own in patients.items]), []
    for parts in repeated_splits(patients.rows, settings, task.seed):
        risk, strength = predict(means, patients.time, patients.event, parts, settings)
        values = {
            "time": patients.time[parts.test],
            "event": patients.event[parts.test],
            "risk": risk,
        }
        repeats.append(Predictions(firsts[parts.test], values, {"strength": strength}))
    outcome = score(repeats, {"cindex": _cindex}, index.groups, task.seed, sites=index.sites)
    outcome.details |= {"patients": len(means), "events": int(patients.event.sum())}
    outcome.charts = [_kaplan_meier(repeats)]
    return outcome


def predict(
    features: Array, time: Array, event: Array, parts: Partition, settings: SurvivalSettings
) -> tuple[Array, float]:
    """Predict the test patients' risks.

    The validation part chooses the strength, and then trains.
    """
    fitted = np.concatenate([parts.train, parts.validation])
    points = principal_components(features, fitted, settings.components)
    train, validation, both = (
        PartialLikelihood(points[rows], time[rows], event[rows])
        for rows in (parts.train, parts.tuning, fitted)
    )
    strength = min(
        sorted(settings.strengths, reverse=True), key=lambda s: validation.loss(train.fit(s))
    )
    return points[parts.test] @ both.fit(strength), strength


def patients_of(index: Index) -> Patients:
    time, event = _column(index, "time"), _column(index, "event")
    if (time < 0).any() or not np.isin(event[~np.isnan(event)], (0, 1)).all():
        raise InputError(
            "its `time` must be 0 or more, and its `event` 1, or 0 if the time is censored."
        )
    members: dict[object, list[int]] = {}
    for item, patient in enumerate(index.groups or range(len(time))):
        if not (index.left_out and index.left_out[item]):
            members.setdefault(patient, []).append(item)
    if len(members) > MOST_PATIENTS:
        raise InputError(
            f"it has over {MOST_PATIENTS:,} patients. Does it lack a `patient` column?"
        )
    items, firsts = [], []
    for _, own in sorted(members.items()):
        known = [item for item in own if not np.isnan(time[item] + event[item])]
        if len({(time[item], event[item]) for item in known}) > 1:
            raise InputError(
                f"the patient of {index.paths[own[0]]} has rows with different times or events."
            )
        if index.splits and len({index.splits[item] for item in own}) > 1:
            raise InputError(f"the patient of {index.paths[own[0]]} is in several of its splits.")
        if known:
            items.append(np.array(own))
            firsts.append(known[0])
    time, event = time[firsts], event[firsts].astype(int)
    if event.sum() < LEAST_EVENTS:
        raise InputError(
            f"it has {event.sum()} events. It needs {LEAST_EVENTS} to be scored, and "
            f"{ENOUGH_EVENTS} to be trusted."
        )
    rows = {
        name: [values[n] for n in firsts]
        for name in ("paths", "splits", "groups", "sites")
        if (values := getattr(index, name))
    }
    # As classes, so that each split gets its share of the events.
    strata = (
        [("censored", "event")[n] for n in event] if (event == 0).sum() >= LEAST_EVENTS else None
    )
    return Patients(
        items, time, event, type(index)(labels=strata, **rows), len(members) - len(items)
    )


def check(index: Index, settings: SurvivalSettings, seed: int) -> list[str]:
    patients, warnings = patients_of(index), []
    splits = repeated_splits(patients.rows, settings, seed)
    if not any(patients.event[parts.test].any() and len(parts.test) > 1 for parts in splits):
        raise InputError("its test split has no event to compare with another patient.")
    if (events := patients.event.sum()) < ENOUGH_EVENTS:
        warnings.append(
            f"it has only {events} events, so its C-index is mostly noise. It needs "
            f"{ENOUGH_EVENTS}."
        )
    elif (
        tested := patients.event[[*{i for parts in splits for i in parts.test}]].sum()
    ) < TESTED_EVENTS:
        warnings.append(
            f"only {tested} of its events are tested, so its C-index is mostly noise. It needs "
            f"{TESTED_EVENTS}."
        )
    if index.sites and any(len({index.sites[item] for item in own}) > 1 for own in patients.items):
        warnings.append(
            "some patients are at several sites. Each is counted at the site of their first row."
        )
    if index.groups:
        warnings += dict.fromkeys(warning for parts in splits for warning in parts.warnings)
    if patients.left_out:
        warnings.append(
            f"{patients.left_out:,} of its patients have no time or no event, and are left out."
        )
    if not index.groups:
        warnings.append("it names no patients, so each row counts as one patient.")
    return warnings


def _column(index: Index, name: str) -> Array:
    found = [cells for column, cells in index.attributes.items() if column.casefold() == name]
    if len(found) != 1:
        raise InputError("survival needs a table with one `time` and one `event` column.")
    words = dict.fromkeys(UNKNOWN, "") | (EVENT_WORDS if name == "event" else {})
    try:
        return numbers([words.get(cell.casefold(), cell) for cell in found[0]])
    except InputError as error:
        remedy = " Write 1 for an event, and 0 if the time is censored." if name == "event" else ""
        raise InputError(f"in its `{name}` column, {error}.{remedy}") from None


def _cindex(values: Mapping[str, Array]) -> Callable[[Array], float]:
    # Two copies of a patient are no comparable pair, so repeating them is weighting them.
    return lambda counts: concordance(
        *(values[key].repeat(counts.astype(int)) for key in ("time", "event", "risk"))
    )


def _kaplan_meier(repeats: list[Predictions]) -> Chart:
    """Chart each patient once, above or below the median risk of their first test split."""
    rows = np.vstack(
        [
            np.column_stack(
                [
                    r.items,
                    r.values["time"],
                    r.values["event"],
                    r.values["risk"] > np.median(r.values["risk"]),
                ]
            )
            for r in repeats
        ]
    )
    rows, points = rows[np.unique(rows[:, 0], return_index=True)[1]], []
    for is_high, name in enumerate(("Lower risk", "Higher risk")):
        time, event = rows[rows[:, 3] == is_high, 1:3].T
        times = np.unique(time)
        alive = np.cumprod([1 - event[time == t].sum() / (time >= t).sum() for t in times])
        steps = (
            [(0.0, 1.0), *zip(times.tolist(), alive.tolist(), strict=True)] if len(times) else []
        )
        points += [(t, share, name) for t, share in steps[:: 1 + len(steps) // 500] + steps[-1:]]
    caption = "Kaplan-Meier curves of the test patients, split at the median predicted risk."
    return Chart(
        kind="steps",
        title="Survival by predicted risk",
        caption=caption,
        x="Time",
        y="Share without the event",
        points=points,
    )


survival = Method(
    "other",
    evaluate,
    "cindex",
    by_site=True,
    reads_columns=True,
    settings=SurvivalSettings,
    kinds=("tiles", "classes", "slides"),
    check=check,
)
