"""Runs, their checkpoints and their results."""

from datetime import datetime
from itertools import compress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from histopick._utils.text import counted
from histopick.schemas.common import (
    Axis,
    Digest,
    Epoch,
    FileName,
    Label,
    Name,
    Named,
    Position,
    Request,
    Value,
)
from histopick.schemas.readings import Location, Reading
from histopick.schemas.selections import Advice, AliasName, Direction, PickName, Role
from histopick.schemas.settings import Pool, Precision
from histopick.schemas.suites import Evaluation, Suite
from histopick.schemas.teams import Owned

CHART_SUFFIX = ".chart.json"  # of its name among a result's artifacts
MOST_POINTS = 2000
REFERENCE = "reference-"  # begins the name of a run that holds one model, at epoch 0
RunOrder = Literal["oldest", "newest", "name"]
LAST_COPY = "may be the last copy, since its file has gone or changed"


class Chart(Request):
    """For a checkpoint's page. Each point is (x, y, its series); for `bars`, x is a name.

    Its `title` and `caption` stand above it, and `x` and `y` name the axes.

    >>> points = [("tumour", 0.9, ""), ("stroma", 0.7, "")]
    >>> histopick.plugins.Chart(kind="bars", title="By class", x="", y="F1", points=points).y
    'F1'
    """

    kind: Literal["bars", "dots", "lines", "steps"]
    title: str
    caption: str = ""
    x: str
    y: str
    points: Annotated[list[tuple[Value | str, Value, str]], Field(max_length=MOST_POINTS)]


class RunCreate(Named):
    pass


class RunSummary(Owned):
    model: str | None = Field(None, description="Its name, if the run holds a reference model.")
    checkpoints: int
    last_epoch: int | None
    jobs_left: int
    jobs_stopped: int = Field(description="That failed or were cancelled, and are still needed.")
    axis: Axis = Field(description="What the fields named `epoch` count.")
    recommended: int | None = Field(description="The epoch that its alias points to.")
    picks: dict[PickName, int] = Field(description="The epochs that the aliases point to.")
    advice: Advice | None
    created_at: datetime

    def at(self, epoch: int) -> Position:
        return Position(self.axis, epoch)

    def unfinished(self) -> dict[str, str]:
        counts = {"left": self.jobs_left, "failed or cancelled": self.jobs_stopped}
        return {what: f"{counted(n, 'job')} {what}" for what, n in counts.items() if n}


class RunInfo(RunSummary):
    suite: Suite | None
    pool: Pool | None
    precision: Precision | None
    repeats: int | None = Field(description="How many a cheap benchmark's score averages.")
    reader_version: int = Field(description="Of the rules by which its files are read.")
    evaluations: list[Evaluation]
    floor_protocols: list[str] = Field([], description="Those that random weights are scored on.")
    warnings: list[str]


class Rewind(Request):
    to: Epoch = Field(description="The last epoch to keep.")


class AliasInfo(BaseModel):
    name: AliasName
    epoch: int | None = Field(description="Null once there is no such pick.")
    weights: str | None
    created_at: datetime


class Prunable(BaseModel):
    epochs: list[int]
    bytes: int
    kept: dict[int, str] = Field(description="Why each other epoch is needed.")
    files: list[str] = Field([], description="The user's own, which no run needs. They stay.")


class Prune(Request):
    epochs: Annotated[list[Epoch], Field(max_length=10_000)]


class CheckpointUpdate(Request):
    """Omitted fields keep their values."""

    weights: Digest | None = None
    file: FileName | None = None
    step: Epoch | None = None
    axis: Axis | None = Field(None, description="What its number counts. An empty run takes it on.")
    loss: Value | None = None
    reading: Reading | None = Field(None, description="How `weights` came from the file.")
    location: Location | None = Field(None, description="Where that file lies.")
    in_place: bool = Field(False, description="No copy is stored. Only for an embedded client.")
    metrics: dict[Label, Value | None] = Field({}, description="A null removes the value.")
    roles: dict[Label, Role] = {}
    replace: bool = Field(False, description="Accept other weights, and drop the old scores.")
    more_follow: bool = Field(
        False, description="More epochs follow at once, so the picks wait for those, or 10 minutes."
    )
    in_training: bool = Field(
        False, description="Held-out tasks then wait for `POST /reconcile?trained=true`."
    )


class ResultInfo(BaseModel):
    protocol: str
    scores: dict[str, float | None]
    variant: str
    details: dict[str, Any]
    artifacts: list[str]
    warnings: list[str]

    def pictures(self) -> list[str]:
        return [name for name in self.artifacts if name.endswith((".png", ".jpg"))]

    def charts(self) -> list[str]:
        return [name for name in self.artifacts if name.endswith(CHART_SUFFIX)]


class CheckpointInfo(BaseModel):
    epoch: int
    step: int | None
    loss: float | None
    file: str | None
    weights: str | None
    pruned: bool
    in_place: bool = Field(False, description="Its weights are read from `location`.")
    location: Location | None = None
    staleness: str | None = Field(None, description="Why a home's file no longer holds it.")
    reading: Reading | None = None
    results: dict[str, ResultInfo] = Field(description="By the name of the evaluation.")


class MetricImport(Request):
    epochs: list[Epoch] | None = None
    files: list[FileName | None] | None = Field(
        None, description="If the run has weights, rows are joined on these and not on the epoch."
    )
    columns: dict[Label, list[Value | None]]
    roles: dict[Label, Role] = {}
    directions: dict[Label, Direction] = {}
    axis: Axis | None = Field(None, description="What `epochs` counts. An empty run takes it on.")
    skip_unmatched: bool = Field(False, description="Drop rows that match no checkpoint.")

    @property
    def rows(self) -> int:
        return len(self.epochs or self.files or ())

    def only_rows(self, keep: list[bool]) -> Self:
        columns = {name: list(compress(values, keep)) for name, values in self.columns.items()}
        epochs, files = (rows and list(compress(rows, keep)) for rows in (self.epochs, self.files))
        return self.model_copy(update={"epochs": epochs, "files": files, "columns": columns})

    @model_validator(mode="after")
    def _one_value_each(self) -> Self:
        lists = [self.epochs, self.files, *self.columns.values()]
        if not self.rows or any(v is not None and len(v) != self.rows for v in lists):
            raise ValueError("give epochs or files, and columns of the same length")
        if unknown := self.directions.keys() - self.columns.keys():
            raise ValueError(f"directions: {min(unknown)!r} is not among the columns")
        return self


class RunImport(MetricImport):
    run: Name = Field(description="It is made if it is new, and only if the table is taken.")


class ImportReport(BaseModel):
    checkpoints: int
    columns: dict[str, Role]
    warnings: list[str] = []
