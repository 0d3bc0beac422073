"""TensorBoard, MLflow and Weights & Biases. Each one's library is imported only when it is used."""

import os
import pkgutil
from dataclasses import replace
from pathlib import Path

from histopick.errors import InputError
from histopick.tables.names import meaning
from histopick.tables.records import Records
from histopick.trackers.base import EVENT_FILES, PREFIX, Row, Tracker

_CLASSES = {"tensorboard": "TensorBoard", "mlflow": "MLflow", "wandb": "WeightsAndBiases"}
# As transformers' Trainer logs them.
_RENAMED = {"train/global_step": "global_step", "train/epoch": "epoch"}


def is_an_address(source: object) -> bool:
    return isinstance(source, str) and source.startswith(tuple(f"{kind}:" for kind in _CLASSES))


def address_of(source: object) -> str | None:
    """Return the address of a tracker, or of a plain path to TensorBoard's event files."""
    if is_an_address(source):
        return str(source)
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    has_events = any(path.rglob(EVENT_FILES)) if path.is_dir() else path.match(EVENT_FILES)
    return f"tensorboard:{path}" if has_events else None


def trackers_at(
    addresses: list[str], home: Path, run: str, *, among_others: bool = False
) -> dict[str, Tracker]:
    """Open the trackers that a run is logged to, perhaps `among_others`."""
    if among_others and (single := [a for a in addresses if not a.startswith("tensorboard:")]):
        raise InputError(
            f"{single[0]} is one run, and these are several. Evaluate each with its own."
        )
    places = [f"{address}/{run}" if among_others else address for address in addresses]
    return {place: _tracker_at(place, home, run) for place in places}


def _tracker_at(address: str, home: Path | None = None, run: str = "") -> Tracker:
    """Make a tracker, not yet connected.

    `home` is for one that cannot tell what it has been sent.
    """
    kind, _, place = str(address).partition(":")
    if not (is_an_address(address) and place.strip()):
        raise InputError(
            f"{address} is no tracker. Give tensorboard:DIR, mlflow:RUN_ID or "
            "wandb:ENTITY/PROJECT/RUN_ID."
        )
    try:
        tracker: type[Tracker] = pkgutil.resolve_name(f"{__name__}.{kind}:{_CLASSES[kind]}")
    except ImportError as error:
        raise InputError(
            f"{address} needs {error.name}. Install histopick with its `{kind}` extra."
        ) from None
    return tracker(place.strip(), home, run)


def read_history(address: str) -> Records:
    tracker = _tracker_at(address)
    try:
        rows = [*map(_plain, tracker.history())]
    except InputError:
        raise
    except Exception as error:  # each library has errors of its own
        raise InputError(f"{address} could not be read: {error}") from error
    # Our epochs would hide the trainer's scores that have only a step.
    scored = [row for row in rows if any(meaning(name).role != "ignored" for name in row)]
    if any("epoch" not in row for row in scored) and any(
        r.get("epoch", r["step"]) != r["step"] for r in scored
    ):
        rows = [{name: value for name, value in row.items() if name != "epoch"} for row in rows]
    if not rows:
        raise InputError(f"{address} holds no scalars.")
    return replace(Records.of_objects(address, enumerate(rows, start=1)), is_a_log=True)


def _plain(row: Row) -> Row:
    """Drop our prefix, which would hide that `extra_` and `held_out_` scores have no vote."""
    plain = {_RENAMED.get(name, name.removeprefix(PREFIX)): value for name, value in row.items()}
    # A trainer's own count of steps goes before the tracker's count of calls.
    for name in ("global_step", "trainer/global_step"):
        plain["step"] = plain.pop(name, plain["step"])
    return plain
