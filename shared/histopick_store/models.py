"""The database's tables. A change here needs a migration."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

from pydantic import BaseModel
from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    MetaData,
    String,
    Text,
    TypeDecorator,
    UniqueConstraint,
    false,
    func,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from histopick.schemas.common import Axis, Position
from histopick.schemas.jobs import JobKind, JobState
from histopick.schemas.readings import READER_VERSION, Location, Reading
from histopick.schemas.runs import REFERENCE
from histopick.schemas.selections import AliasName, Direction, Role
from histopick.schemas.settings import Pool, Precision
from histopick.schemas.suites import Budget, Scoring
from histopick.schemas.teams import TokenRole, Visibility

# Without it SQLite reuses a deleted row's id, and an old id would name something new.
_FRESH_IDS = {"sqlite_autoincrement": True}
BAG = "bag.npy"  # the artifact of an `embed` job


class UtcDateTime(TypeDecorator[datetime]):
    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        # SQLite keeps no zone; its clock is in UTC.
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: Text,
        float: Double,
        datetime: UtcDateTime,
        dict[str, Any]: JSON(none_as_null=True),
        list[str]: JSON,
    }


def _owned_by(target: str, **options: Any) -> Any:
    return mapped_column(ForeignKey(target, ondelete="CASCADE"), **options)


def _now() -> Any:
    return mapped_column(server_default=func.now())


class Team(Base):
    __tablename__ = "teams"
    __table_args__ = (_FRESH_IDS,)

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    turn: Mapped[int] = mapped_column(BigInteger, default=0)  # higher if it was served later


class Token(Base):
    __tablename__ = "tokens"
    __table_args__ = (_FRESH_IDS,)

    id: Mapped[int] = mapped_column(primary_key=True)
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"), index=True)
    name: Mapped[str]
    role: Mapped[TokenRole] = mapped_column(String(16))
    hash: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime] = _now()
    revoked_at: Mapped[datetime | None]


class Event(Base):
    """Who changed what. It names its subject in words, and so outlives it."""

    __tablename__ = "events"
    __table_args__ = (Index(None, "team_id", "id"), _FRESH_IDS)

    id: Mapped[int] = mapped_column(primary_key=True)
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"))
    actor: Mapped[str]
    change: Mapped[str]
    created_at: Mapped[datetime] = _now()


class Blob(Base):
    __tablename__ = "blobs"

    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"), primary_key=True)
    digest: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[int | None] = mapped_column(BigInteger)  # None until it is written whole
    wanted_at: Mapped[datetime]


class Dataset(Base):
    __tablename__ = "datasets"
    __table_args__ = (UniqueConstraint("team_id", "name"), _FRESH_IDS)

    id: Mapped[int] = mapped_column(primary_key=True)
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"))
    name: Mapped[str]
    visibility: Mapped[Visibility] = mapped_column(String(16), default="team")
    manifest: Mapped[dict[str, Any]]
    created_at: Mapped[datetime] = _now()

    team: Mapped[Team] = relationship()


class Run(Base):
    __tablename__ = "runs"
    __table_args__ = (UniqueConstraint("team_id", "name"), _FRESH_IDS)

    id: Mapped[int] = mapped_column(primary_key=True)
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"))
    name: Mapped[str]
    visibility: Mapped[Visibility] = mapped_column(String(16), default="team")
    suite: Mapped[dict[str, Any] | None]
    # Settled with the first suite, so that mixed workers cannot produce mixed protocols.
    pool: Mapped[Pool | None] = mapped_column(String(16))
    precision: Mapped[Precision | None] = mapped_column(String(16))
    repeats: Mapped[int | None]  # where its config states none; kept when our default changes
    stated_axis: Mapped[Axis | None] = mapped_column(String(16))  # by its first table
    reader_version: Mapped[int] = mapped_column(default=READER_VERSION, server_default="1")
    floor: Mapped[str | None]  # stands for its architecture's random weights, as a digest would
    warnings: Mapped[list[str]] = mapped_column(default=list)
    advice: Mapped[dict[str, Any] | None]  # as of when no score was last due
    expects_more: Mapped[bool] = mapped_column(default=False)  # epochs, from a sweep under way
    in_training: Mapped[bool] = mapped_column(server_default=false())  # by someone else's trainer
    reconcile_at: Mapped[datetime | None] = mapped_column(index=True)  # by the registry's upkeep
    created_at: Mapped[datetime] = _now()

    team: Mapped[Team] = relationship()
    training: Mapped["Training | None"] = relationship(cascade="all", passive_deletes=True)
    evaluations: Mapped[list["Evaluation"]] = relationship(
        cascade="all, delete-orphan", passive_deletes=True, order_by="Evaluation.id"
    )

    @property
    def budget(self) -> Budget:
        """Return the suite's budget, or 0 if there is none."""
        budget: Budget = (self.suite or {}).get("budget", 0)
        return budget

    @property
    def voters(self) -> list["Evaluation"]:
        """Return the benchmarks that vote in the recommendation."""
        return [each for each in self.evaluations if each.decides and each.votes]

    def model_in(self, checkpoints: Sequence[tuple[int, str | None]]) -> str | None:
        """Name the reference model that it holds, if any, given its epochs and their files."""
        is_one = self.name.startswith(REFERENCE) and [epoch for epoch, _ in checkpoints] == [0]
        return checkpoints[0][1] if is_one else None

    @property
    def is_trained(self) -> bool:
        return self.training.finished if self.training else not self.in_training

    @property
    def axis(self) -> Axis:
        """Return what the `epoch` of its checkpoints counts."""
        return self.stated_axis or "epoch"

    def at(self, epoch: int) -> Position:
        return Position(self.axis, epoch)


class Training(Base):
    """Of a run that histopick trains itself: its settings, and where it would resume."""

    __tablename__ = "trainings"

    run_id: Mapped[int] = _owned_by("runs.id", primary_key=True)
    dataset_id: Mapped[int] = mapped_column(ForeignKey("datasets.id"), index=True)
    settings: Mapped[dict[str, Any]]
    state: Mapped[str | None]  # a blob with both models and the optimiser
    step: Mapped[int] = mapped_column(BigInteger, default=0)
    finished: Mapped[bool] = mapped_column(default=False)

    dataset: Mapped[Dataset] = relationship()


class Checkpoint(Base):
    __tablename__ = "checkpoints"
    __table_args__ = (UniqueConstraint("run_id", "epoch"), _FRESH_IDS)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = _owned_by("runs.id")
    epoch: Mapped[int] = mapped_column(BigInteger)
    step: Mapped[int | None] = mapped_column(BigInteger)
    loss: Mapped[float | None]
    file: Mapped[str | None]
    weights: Mapped[str | None]
    reading: Mapped[dict[str, Any] | None]  # of its file, if a client made the weights from one
    location: Mapped[dict[str, Any] | None]  # of that file, if it is the user's
    in_place: Mapped[bool] = mapped_column(server_default=false())  # no blob holds its weights
    pruned: Mapped[bool] = mapped_column(server_default=false())  # its scores stay
    in_budget: Mapped[bool] = mapped_column(server_default=false())
    is_screened: Mapped[bool] = mapped_column(server_default=false())  # before it is in the budget
    created_at: Mapped[datetime] = _now()

    @property
    def place(self) -> Location | None:
        return Location.model_validate(self.location) if self.location else None

    @property
    def how_read(self) -> Reading:
        return Reading.model_validate(self.reading or {})


class Alias(Base):
    """Where a pick has pointed. A name's last row is where it points now."""

    __tablename__ = "aliases"
    __table_args__ = (_FRESH_IDS,)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = _owned_by("runs.id", index=True)
    name: Mapped[AliasName] = mapped_column(String(16))
    epoch: Mapped[int | None] = mapped_column(BigInteger)  # None once there is no such pick
    weights: Mapped[str | None]
    created_at: Mapped[datetime] = _now()


class StoredSpec(Base):
    __tablename__ = "protocols"

    digest: Mapped[str] = mapped_column(primary_key=True)
    spec: Mapped[dict[str, Any]]


class Evaluation(Base):
    """One rank metric or benchmark of a run's suite."""

    __tablename__ = "evaluations"
    __table_args__ = (UniqueConstraint("run_id", "name"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = _owned_by("runs.id")
    name: Mapped[str]
    dataset_id: Mapped[int] = mapped_column(ForeignKey("datasets.id"), index=True)
    protocol_digest: Mapped[str] = mapped_column(ForeignKey("protocols.digest"))
    stored_scoring: Mapped[dict[str, Any]] = mapped_column("scoring", server_default="{}")
    votes: Mapped[bool]
    is_held_out: Mapped[bool] = mapped_column(server_default=false())
    sample_of: Mapped[str | None]  # the benchmark that it screens candidates for
    work: Mapped[dict[str, Any]]

    dataset: Mapped[Dataset] = relationship()
    protocol: Mapped[StoredSpec] = relationship(lazy="joined", innerjoin=True)

    @property
    def scoring(self) -> Scoring:
        return Scoring.model_validate(self.stored_scoring)

    @property
    def decides(self) -> bool:
        """Tell whether the recommendation waits for it."""
        return self.scoring.role != "rank" and bool(self.votes or self.sample_of)

    @property
    def metric_names(self) -> dict[str, str]:
        return self.scoring.metric_names(self.name, is_extra=not (self.votes or self.is_held_out))


class Result(Base):
    """The scores of some weights under a protocol. It belongs to no run, so it is computed once."""

    __tablename__ = "results"

    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"), primary_key=True)
    weights: Mapped[str] = mapped_column(primary_key=True)
    protocol_digest: Mapped[str] = mapped_column(ForeignKey("protocols.digest"), primary_key=True)
    scores: Mapped[dict[str, Any]]
    resampled: Mapped[list[float | None]] = mapped_column(JSON, deferred=True)
    repeated: Mapped[list[float | None]] = mapped_column(JSON, server_default="[]", deferred=True)
    variant: Mapped[str]
    details: Mapped[dict[str, Any]]
    warnings: Mapped[list[str]]
    artifacts: Mapped[dict[str, Any]]  # file name to blob digest
    created_at: Mapped[datetime] = _now()


class Metric(Base):
    """A column that the user reports, as opposed to one that workers compute."""

    __tablename__ = "metrics"
    __table_args__ = (UniqueConstraint("run_id", "name"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = _owned_by("runs.id")
    name: Mapped[str]
    role: Mapped[Role | None] = mapped_column(String(16))  # None: as the name suggests
    direction: Mapped[Direction | None] = mapped_column(String(16))  # likewise


class Score(Base):
    """A reported metric's value."""

    __tablename__ = "scores"

    checkpoint_id: Mapped[int] = _owned_by("checkpoints.id", primary_key=True)
    metric_id: Mapped[int] = _owned_by("metrics.id", primary_key=True, index=True)
    value: Mapped[float]


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "state", "pool", "team_id", "id"),
        Index(None, "team_id", "key"),
        _FRESH_IDS,
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"))
    run_id: Mapped[int | None] = _owned_by("runs.id", index=True)
    checkpoint_id: Mapped[int | None] = _owned_by("checkpoints.id", index=True)
    kind: Mapped[JobKind] = mapped_column(String(16))
    title: Mapped[str]
    key: Mapped[str | None]  # jobs with the same key have the same outcome
    affects_pick: Mapped[bool] = mapped_column("decisive", default=False)
    delay: Mapped[int] = mapped_column(server_default="0")  # its run's jobs with less go first
    inputs: Mapped[list[str]] = mapped_column(default=list)  # blobs that it alone refers to
    pool: Mapped[str]
    spec: Mapped[dict[str, Any]]
    work: Mapped[int] = mapped_column(BigInteger)
    state: Mapped[JobState] = mapped_column(String(16), default="queued")
    attempt: Mapped[int] = mapped_column(default=0)
    lost_attempts: Mapped[int] = mapped_column("losses", default=0)  # whose worker vanished
    lease: Mapped[datetime | None]
    progress: Mapped[float] = mapped_column(default=0.0)
    log: Mapped[str] = mapped_column(default="", deferred=True)
    error: Mapped[str | None]
    seconds: Mapped[float | None]
    seconds_left: Mapped[float | None]
    worker: Mapped[str | None]
    result: Mapped[dict[str, Any] | None]
    artifacts: Mapped[dict[str, Any]] = mapped_column(default=dict)  # file name to blob digest
    created_at: Mapped[datetime] = _now()
    wanted_at: Mapped[datetime] = _now()  # when it was last submitted, or finished

    run: Mapped[Run | None] = relationship()
    checkpoint: Mapped[Checkpoint | None] = relationship()


class Worker(Base):
    """Only to be shown: leases, and not this, decide whose a job is."""

    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    pools: Mapped[list[str]]
    busy: Mapped[bool]
    expected_by: Mapped[datetime]  # unless it is heard from again by then, it is gone


class Selection(Base):
    """Picks with the table that they came from. Never changed."""

    __tablename__ = "selections"
    __table_args__ = (_FRESH_IDS,)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = _owned_by("runs.id", index=True)
    document: Mapped[dict[str, Any]]
    created_at: Mapped[datetime] = _now()


class EvaluateSpec(BaseModel):
    """One checkpoint on one dataset, for every evaluation that it still lacks there.

    A job with no checkpoint scores its run's floor.
    """

    weights: str
    dataset_id: int
    protocols: dict[str, str]  # an evaluation's name to its protocol's digest
    # For the slide task: an `embed` job takes one slide, and its `evaluate` job all their bags.
    slide: int | None = None
    bags: list[str] = []
