"""Record what users report: an epoch at a time, or a whole table."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import PurePosixPath

from sqlalchemy import bindparam, delete, exists, select
from sqlalchemy import update as sql_update
from sqlalchemy.orm import Session

from histopick._utils.text import truncated_list
from histopick.errors import ConflictError, InputError, NotFoundError
from histopick.schemas.readings import Reading
from histopick.schemas.runs import CheckpointUpdate, MetricImport
from histopick.schemas.selections import Direction, Role
from histopick.schemas.training import TrainingUpdate
from histopick_store.blobs import hold, release, require
from histopick_store.database import now
from histopick_store.models import Alias, Checkpoint, Metric, Run, Score, Training
from histopick_store.reconcile import reconcile
from histopick_store.results import colliding, with_weights

PATIENCE_FOR_MORE = timedelta(minutes=10)
READ_ANEW = (
    "Some files now read differently, since their config, --model or --key has changed. They are "
    "scored again as they read now."
)

_METRICS_OF_RUN = select(Metric.name, Metric.id).where(Metric.run_id == bindparam("run"))


def record_epoch(db: Session, run: Run, epoch: int, update: CheckpointUpdate) -> Checkpoint:
    in_place = _is_left_in_place(db, run, update)
    checkpoint = db.scalar(select(Checkpoint).filter_by(run_id=run.id, epoch=epoch))
    if update.axis not in (None, run.axis):
        if db.scalar(select(exists().where(Checkpoint.run_id == run.id))):
            raise ConflictError(f"Run {run.name} goes by {run.axis}, and not by {update.axis}.")
        run.stated_axis = update.axis
    if checkpoint is None and update.step is None and run.axis == "step":
        by_step = exists().where(Checkpoint.run_id == run.id, Checkpoint.step == Checkpoint.epoch)
        if db.scalar(select(by_step)):
            raise ConflictError(
                f"Run {run.name} goes by step, since its first checkpoint had a step and no epoch. "
                "Give the step here too, or start a run with an epoch in every call."
            )
    reading = update.reading
    if reading and not (checkpoint and checkpoint.weights):
        _require_the_runs_model(db, run, epoch, reading)
    if checkpoint is None:
        db.add(checkpoint := Checkpoint(run_id=run.id, epoch=epoch))
    elif reading and _is_read_anew(checkpoint, update, reading):
        reading = reading.model_copy(update={"notes": [*reading.notes[:49], READ_ANEW]})
    elif update.weights and checkpoint.weights not in (None, update.weights):
        if not update.replace:
            raise ConflictError(
                f"Run {run.name} already has other weights for {run.at(epoch)} "
                f"({checkpoint.file or checkpoint.weights}). If training was restarted, drop the "
                "old epochs with `histopick run rewind`, or set `replace`; "
                "if this is another run, give it another name."
            )
        db.execute(delete(Score).filter_by(checkpoint_id=checkpoint.id))
        checkpoint.loss = checkpoint.step = checkpoint.file = checkpoint.location = None
    if update.file and update.weights:
        # A trainer overwrites `checkpoint.pth`, so that name no longer leads to an earlier epoch.
        overwritten = sql_update(Checkpoint).filter_by(run_id=run.id, file=update.file)
        db.execute(overwritten.where(Checkpoint.weights != update.weights).values(file=None))
    keeps_its_step = checkpoint.weights and checkpoint.step is not None and not update.weights
    for field in ("weights", "file", "loss", *(() if keeps_its_step else ["step"])):
        if (value := getattr(update, field)) is not None:
            setattr(checkpoint, field, value)
    if update.weights:
        checkpoint.pruned, checkpoint.in_place = False, in_place
        if update.location or update.file:
            checkpoint.location = update.location.model_dump() if update.location else None
        checkpoint.reading = reading.model_dump(exclude_defaults=True) if reading else None
    db.flush()
    columns = {name: [value] for name, value in update.metrics.items()}
    _write_scores(db, run, [checkpoint], columns, update.roles, {}, clear_gaps=True)
    if checkpoint.weights:
        run.expects_more = update.more_follow
        run.in_training |= update.in_training
        run.reconcile_at = now(db) + PATIENCE_FOR_MORE if update.more_follow else run.reconcile_at
        reconcile(db, run, only=checkpoint)
    elif run.reconcile_at is None:
        run.reconcile_at = now(db)  # so that a training loop does not wait for a selection
    return checkpoint


def renumber_by_step(db: Session, run: Run) -> None:
    checkpoints = db.scalars(select(Checkpoint).filter_by(run_id=run.id)).all()
    steps = {c.epoch: c.step for c in checkpoints if c.step is not None}
    if run.axis == "step":
        return
    if run.training or len({*steps.values()}) < len(checkpoints):
        raise ConflictError(
            f"Run {run.name} goes by epoch, and cannot be renumbered, since histopick trains it or "
            "not every checkpoint has a step of its own. Start a new run, with --axis step."
        )
    for passing in (True, False):  # by way of negative numbers, so that no two ever agree
        for checkpoint in checkpoints:
            checkpoint.epoch = -1 - (steps[checkpoint.epoch] if passing else checkpoint.epoch)
        db.flush()
    for alias in db.scalars(select(Alias).filter_by(run_id=run.id).where(Alias.epoch.is_not(None))):
        alias.epoch = steps.get(alias.epoch or 0)
    run.stated_axis = "step"
    reconcile(db, run)


def _require_the_runs_model(db: Session, run: Run, epoch: int, reading: Reading) -> None:
    """Refuse another model, since a run's checkpoints share their heads and other settings."""
    last = db.scalar(with_weights(run).order_by(Checkpoint.epoch.desc()).limit(1))
    if not (last and (known := last.how_read).shape and reading.shape):
        return
    # With another --model or --key, the same model may be described in other words.
    if known.shape != reading.shape and known.reading_options() == reading.reading_options():
        raise ConflictError(
            f"{run.at(epoch).title()} is {reading.shape}, but {run.at(last.epoch)} of run "
            f"{run.name} is {known.shape}. Give this model a run of its own."
        )


def _is_left_in_place(db: Session, run: Run, update: CheckpointUpdate) -> bool:
    """Tell whether the weights stay in place, or must be stored. A copy that exists is used."""
    if not update.weights:
        return False
    if update.in_place and update.location:
        return not hold(db, run.team_id, [update.weights])
    require(db, run.team_id, [update.weights], "weights")
    return False


def _is_read_anew(checkpoint: Checkpoint, update: CheckpointUpdate, reading: Reading) -> bool:
    """Tell whether the weights differ only in how the file is read, so reported values hold."""
    before = checkpoint.how_read
    is_untouched = reading.source is not None and reading.source == before.source
    is_told_otherwise = reading.reading_options() != before.reading_options() and not before.source
    is_its_file = update.file is not None and update.file == checkpoint.file
    differs = checkpoint.weights not in (None, update.weights)
    return differs and is_its_file and (is_untouched or is_told_otherwise)


def record_table(db: Session, run: Run, table: MetricImport) -> tuple[int, list[str]]:
    """Record a table; return how many checkpoints got values, and warnings. Reconcile next."""
    known = {c.epoch: c for c in db.scalars(select(Checkpoint).filter_by(run_id=run.id))}
    has_weights, warnings = any(checkpoint.weights for checkpoint in known.values()), []
    if not known:
        run.stated_axis = table.axis
    elif table.axis not in (None, run.axis) and not (has_weights and table.files):
        table, warning = _on_the_runs_axis(run, known.values(), table)
        warnings.append(warning)
    if not has_weights and (table.epochs or not any(c.file for c in known.values())):
        if table.epochs is None:
            raise InputError(
                f"Run {run.name} has no checkpoint files to join the table on. Add an epoch column."
            )
        db.add_all(new := [Checkpoint(run_id=run.id, epoch=e) for e in {*table.epochs} - {*known}])
        db.flush()
        known |= {checkpoint.epoch: checkpoint for checkpoint in new}
        rows = [known[epoch] for epoch in table.epochs]
        for checkpoint, file in zip(rows, table.files or (), strict=False):
            checkpoint.file = file or checkpoint.file
    elif table.files is not None:
        matches = _matching_files(known.values(), table.files)
        table = _without_unmatched(table, list(map(bool, matches)))
        rows = _joined_on_file(run, known.values(), table.files or [])
    else:
        table = _without_unmatched(table, [epoch in known for epoch in table.epochs or []])
        rows = _joined_on_epoch(run, known, table.epochs or [])
    if len({checkpoint.id for checkpoint in rows}) < len(rows):
        raise InputError("Several rows are about the same checkpoint. Keep one of them.")
    _write_scores(db, run, rows, table.columns, table.roles, table.directions, clear_gaps=False)
    return len(rows), warnings


def _on_the_runs_axis(
    run: Run, checkpoints: Iterable[Checkpoint], table: MetricImport
) -> tuple[MetricImport, str]:
    differ = f"The table goes by {table.axis}, and run {run.name} by {run.axis}."
    epoch_at = {c.step: c.epoch for c in checkpoints if c.step is not None}
    matched = [step in epoch_at for step in table.epochs or ()]
    if table.axis != "step" or not any(matched) or not (all(matched) or table.skip_unmatched):
        is_by_step = run.axis == "step" and all(matched)  # its `epoch` column holds the steps
        if run.stated_axis and not is_by_step:
            raise InputError(f"{differ} Give it a column of {run.axis}s, or use another run.")
        return table, f"{differ} Its numbers were taken for the run's {run.axis}s."
    table = table.only_rows(matched)
    epochs = [epoch_at[step] for step in table.epochs or ()]
    joined = table.model_copy(update={"epochs": epochs})
    return joined, f"{differ} Rows were joined on the step that each checkpoint was recorded with."


def _without_unmatched(table: MetricImport, matched: list[bool]) -> MetricImport:
    """Drop unmatched rows.

    A table of which nothing matches stays whole, for the join to say why.
    """
    return table.only_rows(matched) if table.skip_unmatched and any(matched) else table


def _joined_on_epoch(
    run: Run, known: Mapping[int, Checkpoint], epochs: list[int]
) -> list[Checkpoint]:
    def matches(offset: int) -> int:
        return sum(epoch + offset in known for epoch in epochs)

    if unknown := [epoch for epoch in epochs if epoch not in known]:
        offset = max((0, 1, -1), key=matches)
        remedies = []
        if offset:
            remedies.append(
                f"{matches(offset)} of the {len(epochs)} rows match if the epochs are shifted by "
                f"{offset:+}: pass --epoch-offset {offset} (added to any offset that you gave)."
            )
        if matches(offset) < len(epochs):
            remedies.append(
                "To drop the rows of epochs that were not saved, pass --skip-unmatched. "
                "A log of DINO's also needs --epoch-offset 1."
            )
        raise InputError(
            f"Run {run.name} has no checkpoint at {run.axis} {truncated_list(unknown)}; "
            f"it has {truncated_list(sorted(known))}. {' '.join(remedies)}"
        )
    return [known[epoch] for epoch in epochs]


def _joined_on_file(
    run: Run, checkpoints: Collection[Checkpoint], files: list[str | None]
) -> list[Checkpoint]:
    matches = _matching_files(checkpoints, files)
    for file, found in zip(files, matches, strict=True):
        if len(found) != 1:
            raise InputError(
                f"The file {file or '(empty)'} matches {len(found)} checkpoints of run {run.name}, "
                f"whose files are {truncated_list(c.file for c in checkpoints if c.file)}. "
                f"Correct or remove that row{'' if found else ', or pass --skip-unmatched'}."
            )
    return [checkpoint for (checkpoint,) in matches]


def _matching_files(
    checkpoints: Collection[Checkpoint], files: list[str | None]
) -> list[list[Checkpoint]]:
    """Match files to checkpoints. Either side may have more of the path than the other."""

    def parts(file: str | None) -> tuple[str, ...]:
        return PurePosixPath((file or "").replace("\\", "/").casefold()).parts[::-1]

    known = [(parts(checkpoint.file), checkpoint) for checkpoint in checkpoints if checkpoint.file]
    return [
        [c for own, c in known if wanted and own[: len(wanted)] == wanted[: len(own)]]
        for wanted in map(parts, files)
    ]


def _write_scores(
    db: Session,
    run: Run,
    checkpoints: Sequence[Checkpoint],
    columns: Mapping[str, Sequence[float | None]],
    roles: Mapping[str, Role],
    directions: Mapping[str, Direction],
    *,
    clear_gaps: bool,
) -> None:
    for checkpoint, loss in zip(checkpoints, columns.get("loss", ()), strict=False):
        checkpoint.loss = checkpoint.loss if loss is None and not clear_gaps else loss
    columns = {name: values for name, values in columns.items() if name != "loss"}
    if not (columns or roles):
        return
    metrics = _metric_ids(db, run, columns, roles)
    for name in directions.keys() & columns.keys():
        db.get_one(Metric, metrics[name]).direction = directions[name]
    ids, scores = [checkpoint.id for checkpoint in checkpoints], []
    for row, owner in enumerate(ids):
        for name, values in columns.items():
            if (value := values[row]) is not None:
                scores.append((owner, metrics[name], value))
            elif clear_gaps:
                db.execute(delete(Score).filter_by(checkpoint_id=owner, metric_id=metrics[name]))
    if scores:
        _upsert_scores(db, scores)


def _upsert_scores(db: Session, scores: list[tuple[int, int, float]]) -> None:
    """Write through the driver, since binding each row would take most of an import's time."""
    statement = (
        "INSERT INTO scores (checkpoint_id, metric_id, value) {} "
        "ON CONFLICT (checkpoint_id, metric_id) DO UPDATE SET value = excluded.value"
    )
    if db.get_bind().dialect.name == "sqlite":
        db.connection().exec_driver_sql(statement.format("VALUES (?, ?, ?)"), scores)
    else:
        rows = "SELECT * FROM unnest(%s::bigint[], %s::bigint[], %s::float8[])"
        arrays = tuple(f"{{{','.join(map(repr, column))}}}" for column in zip(*scores, strict=True))
        db.connection().exec_driver_sql(statement.format(rows), arrays)


def _metric_ids(
    db: Session, run: Run, names: Collection[str], roles: Mapping[str, Role]
) -> dict[str, int]:
    known = db.connection().execute(_METRICS_OF_RUN, {"run": run.id})
    metrics: dict[str, int] = dict(known.all())
    unknown = [name for name in (*names, *roles) if name not in metrics]
    if taken := unknown and colliding(run, unknown):
        raise ConflictError(
            f"histopick fills in {truncated_list(taken)} for run {run.name} itself. "
            "Report yours under another name."
        )
    db.add_all(new := [Metric(run_id=run.id, name=name) for name in names if name not in metrics])
    db.flush()
    metrics |= {metric.name: metric.id for metric in new}
    for name, role in roles.items():
        if name in metrics:
            db.get_one(Metric, metrics[name]).role = role
        elif (name, role) != ("loss", "ignored"):
            raise InputError(
                f"roles: run {run.name} has no reported metric {name!r} that can vote."
            )
    return metrics


def training_of(run: Run) -> Training:
    if run.training is None:
        raise NotFoundError(f"histopick does not train run {run.name}.")
    return run.training


def record_training(db: Session, run: Run, update: TrainingUpdate) -> None:
    """Record the progress, under the caller's lock of the run. Repeating it is harmless."""
    training = training_of(run)
    if training.state not in (update.previous, update.state):
        raise ConflictError(
            f"Another process is training run {run.name} too, and has saved step "
            f"{training.step:,}. Let only one go on."
        )
    require(db, run.team_id, [update.state], "state")
    release(db, run.team_id, {update.previous or ""} - {update.state})
    training.state, training.step, training.finished = update.state, update.step, update.finished
    if update.checkpoint:
        record_epoch(db, run, update.checkpoint.epoch, update.checkpoint)
