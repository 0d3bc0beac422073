"""Patho-Bench's probe of outcomes: a penalised Cox model on the mean of each patient's tiles."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat

from histopick.methods.components import principal_components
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
# These words mean the same in any column. The others answer the column's name.
OUTCOMES = {
    **dict.fromkeys(("dead", "deceased", "died", "death", "event", "recurred", "progressed"), 1),
    **dict.fromkeys(("alive", "living", "censored", "diseasefree", "disease free"), 0),
}
ANSWERS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
UNKNOWN = re.compile(r"\[.*\]|not \w+|unknown|missing|'?--|\?|\.")  # as in TCGA
_ENDPOINT = r"(?:(os|overall|dss|dfs|dfi|pfs|pfi|rfs)_?)?"
_UNIT, _FOLLOWED = r"(?:days|months|years)", r"(?:surv(?:ival)?|follow_?up)_?"
# Each matches a column's name, and gives its endpoint. The earlier ones have the better claim.
TIME_NAMES = (
    rf"{_ENDPOINT}(?:surv(?:ival)?_?)?(?:time(?:_to_event)?|duration)(?:_(?:in_)?{_UNIT})?",
    rf"{_ENDPOINT}(?:{_FOLLOWED})?(?:time|{_UNIT})|futime|days_to_event",
)
CENSORSHIP = rf"{_ENDPOINT}(?:censorship|(?:is_)?censored)"  # is 1 where there was no event
EVENT_NAMES = (
    rf"{_ENDPOINT}event(?:_observed)?|{CENSORSHIP}",
    rf"{_ENDPOINT}(?:survival_)?status|(?:os_)?(vital)_status|(death|dead)|fustat",
    r"(os|dss|dfs|dfi|pfs|pfi|rfs)",
)
MOST_STEPS, TOLERANCE = 50, 1e-9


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
    time, event = outcomes_of(index).values()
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
        if index.folds and len({index.folds[item] for item in own}) > 1:
            raise InputError(f"the patient of {index.paths[own[0]]} is in several of its folds.")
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
        for name in ("paths", "splits", "groups", "sites", "folds")
        if (values := getattr(index, name))
    }
    # As classes, so that each split gets its share of the events.
    strata = (
        [("censored", "event")[n] for n in event] if (event == 0).sum() >= LEAST_EVENTS else None
    )
    return Patients(
        items, time, event, type(index)(labels=strata, **rows), len(members) - len(items)
    )


def splits_of_items(index: Index, settings: SurvivalSettings, seed: int) -> list[Partition]:
    """Return the patients' splits, with all of each patient's tiles or slides in their place."""
    patients = patients_of(index)

    def items(rows: Array) -> Array:
        return np.array([item for row in rows for item in patients.items[row]], int)

    return [
        replace(parts, train=items(parts.train), validation=items(parts.validation))
        for parts in repeated_splits(patients.rows, settings, seed)
    ]


def check(index: Index, settings: SurvivalSettings, seed: int) -> list[str]:
    patients, warnings = patients_of(index), []
    if [*map(_key, pair := _pair(index))] != ["time", "event"] and not {*pair} <= {*index.roles}:
        warnings.append("its times are taken from `{}`, and its events from `{}`.".format(*pair))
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


def outcomes_of(index: Index, settings: object = None) -> dict[str, Array]:
    """Return each item's `time`, and its `event`: 1 if that ends it. What is unknown is NaN."""
    time_name, event_name = _pair(index)
    time, event = _numbers(index, time_name, {}), _numbers(index, event_name, ANSWERS)
    for name, is_wrong, right in (
        (time_name, time < 0, "0 or more"),
        (event_name, ~np.isin(event, (0, 1)) & ~np.isnan(event), "1 or 0"),
    ):
        for item in np.flatnonzero(is_wrong).tolist():
            raise InputError(f"{_cell(index, name, item)}. It must be {right}, or empty.")
    if re.fullmatch(CENSORSHIP, _key(event_name)):
        event = 1 - event
    elif "censor" in _key(event_name):
        raise InputError(
            f"some cohorts write 1 in `{event_name}` for an event, and others for none. Rename it "
            "`event` or `censorship`."
        )
    words = (cell.casefold().rpartition(":")[2] for cell in index.attributes[event_name])
    said = [OUTCOMES.get(word, own) for word, own in zip(words, event, strict=True)]
    return {"time": time, "event": np.array(said, float)}


def _pair(index: Index) -> tuple[str, str]:
    """Find the column of times and the column of events, which must be of one endpoint."""
    times, events = _columns(index, "time", TIME_NAMES), _columns(index, "event", EVENT_NAMES)
    every = [*product(times, events)]
    pairs = (
        [(t, e) for t, e in every if (_key(t), _key(e)) == ("time", "event")]
        or [(t, e) for t, e in every if t in index.roles and e in index.roles]
        or [(t, e) for t, e in every if times[t] == events[e] != ""]
        or [(t, e) for t, e in every if "" in (times[t], events[e])]
    )
    if len(pairs) != 1:
        raise InputError(
            "survival needs one column of times and one of events, of one endpoint, among "
            f"{', '.join([*times, *events] if every else [*index.attributes][:20]) or 'none'}. "
            "Name them with --column time=NAME and --column event=NAME."
        )
    return pairs[0]


def _columns(
    index: Index, role: Literal["time", "event"], names: tuple[str, ...]
) -> dict[str, str]:
    """Find the columns that could have a role, with the endpoint that each is of."""
    stated, found = index.columns_named(role), dict[str, str]()
    for pattern in names:
        matches = {c: re.fullmatch(pattern, _key(c)) for c in stated or index.attributes}
        ends = {c: "".join(match.groups("")) for c, match in matches.items() if match}
        ends = {c: re.sub("overall|vital|death|dead", "os", end) for c, end in ends.items()}
        found |= {column: end for column, end in ends.items() if end not in found.values()}
    return dict.fromkeys(stated, "") | found


def _key(column: str) -> str:
    return "_".join(re.findall(r"[a-z\d]+", column.casefold()))


def _numbers(index: Index, name: str, answers: Mapping[str, str]) -> Array:
    cells = [cell.casefold() for cell in index.attributes[name]]
    cells = [re.sub(r"^([01]):\D.*", r"\1", cell) for cell in cells]  # cBioPortal's 1:DECEASED
    words = dict.fromkeys(OUTCOMES if answers else (), "") | dict(answers)
    cells = ["" if UNKNOWN.fullmatch(cell) else words.get(cell, cell) for cell in cells]
    try:
        return numbers(cells)
    except InputError as error:
        wrong = next((n for n, cell in enumerate(cells) if cell and repr(cell) in str(error)), None)
        place = f"in its `{name}`" if wrong is None else _cell(index, name, wrong)
        remedy = " Write 1 for an event, and 0 if the time is censored." if answers else ""
        raise InputError(f"{place}: {error}.{remedy}") from None


def _cell(index: Index, name: str, item: int) -> str:
    patient = f" (patient {index.groups[item]})" if index.groups else ""
    return f"the `{name}` of {index.paths[item]}{patient} is {index.attributes[name][item]!r}"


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
    splits=splits_of_items,
    outcomes=outcomes_of,
)


class PartialLikelihood:
    def __init__(self, points: Array, time: Array, event: Array) -> None:
        self._points, self._event = points, event.astype(bool)
        times = np.sort(time[self._event])[:, None]
        first, ties = (
            np.searchsorted(times[:, 0], times),
            (times == times.T).sum(axis=1, keepdims=True),
        )
        gone = (np.arange(len(times))[:, None] - first) / ties
        # (events, patients): how much of each is still at risk. Tied events leave bit by bit.
        self._at_risk = (time >= times) - gone * ((time == times) & self._event)

    def loss(self, weights: Array) -> float:
        """Return the negative log likelihood for each patient."""
        risks = self._points @ weights
        risks -= risks.max()
        totals = (self._at_risk @ np.exp(risks)).clip(min=1e-300)
        return float(np.log(totals).sum() - risks[self._event].sum()) / len(risks)

    def fit(self, strength: float) -> Array:
        """Find the minimum of the loss + strength × |weights|² / 2, by Newton's method."""

        def objective(weights: Array) -> float:
            return self.loss(weights) + strength * float(weights @ weights) / 2

        weights = np.zeros(self._points.shape[1])
        for _ in range(MOST_STEPS):
            slope, curvature = self._derivatives(weights)
            slope += strength * weights
            step = np.linalg.solve(curvature + strength * np.eye(len(weights)), slope)
            if step @ slope < TOLERANCE**2:
                break
            before = objective(weights)
            while objective(weights - step) > before + TOLERANCE:
                step /= 2
            weights = weights - step
        return weights

    def _derivatives(self, weights: Array) -> tuple[Array, Array]:
        points = self._points
        risks = points @ weights
        shares = self._at_risk * np.exp(risks - risks.max())
        shares /= shares.sum(axis=1, keepdims=True).clip(min=1e-300)
        expected, means = shares.sum(axis=0), shares @ points
        curvature = (points.T * expected) @ points - means.T @ means
        return (expected - self._event) @ points / len(points), curvature / len(points)
