"""A selection, and how to ask for one."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, computed_field

from histopick.schemas.common import Axis, Id, Notice, Position, Request
from histopick.schemas.explanations import Explanation

Role = Literal["classification", "segmentation", "other", "rank", "ignored"]
Direction = Literal["higher", "lower", "near_one"]  # which values are better
# `extra` has no vote by its name, and `noise` only describes another column.
ColumnKind = Literal["metric", "loss", "held_out", "extra", "noise"]
PickName = Literal["all_round", "classification", "segmentation"]
AliasName = Literal["recommended", PickName]
Verdict = Literal["clear", "likely", "keep_final"]
Columns = dict[str, list[int | float | None]]
ColumnNames = str | Iterable[str]

BENCHMARK_ROLES: tuple[Role, ...] = ("classification", "segmentation", "other")


def titled(name: str, direction: Direction, *, votes: bool = True) -> str:
    """Name a column with what a reader could not guess: its direction, and that it has no vote."""
    better = {"lower": "lower is better", "near_one": "best near 1"}.get(direction)
    marks = ", ".join(filter(None, [better, None if votes else "no vote"]))
    return f"{name} ({marks})" if marks else name


class TableOptions(Request):
    """How to read a table, where its columns' names would suggest otherwise."""

    classification: list[str] = []
    segmentation: list[str] = []
    other: list[str] = Field([], description="Benchmarks that vote in `recommended` alone.")
    rank: list[str] = []
    ignore: list[str] = Field([], description="Columns, or whole benchmarks.")
    lower: list[str] = Field([], description="Columns in which lower is better.")
    axis: Axis | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick these options from a function's arguments.

        A name may stand alone, for a list of one.
        """
        given = {name: arguments[name] for name in TableOptions.model_fields if name != "axis"}
        lists = {k: [v] if isinstance(v, str) else () if v is None else v for k, v in given.items()}
        return cls.checked({"axis": arguments["axis"], **lists})


class SelectionRequest(TableOptions):
    run: Id
    others: list[Id] = Field([], max_length=999, description="More runs, to choose among them all.")
    allow_empty: bool = Field(False, description="Give null picks where none can be made.")
    smooth: bool = Field(False, description="Run the algorithm on denoised curves.")
    store: bool = True


class Candidate(BaseModel):
    epoch: int
    score: float = Field(description="The sum of its scaled benchmark scores.")
    pairs: list[tuple[str, str]] = Field(description="The (benchmark, rank metric) pairs it won.")


class Confidence(BaseModel):
    chance: float = Field(description="That this epoch would be chosen again.")
    tied: list[int] = Field(
        description="The recommendation's `tied`. The pick is tied with it if it is among them."
    )
    gain: dict[str, tuple[float, float]] = Field(description="The 95% interval of each gain.")


class Advice(BaseModel):
    stop: bool
    reason: str


class Choice(BaseModel):
    epoch: int
    file: str | None = Field(description="Null too once it is known to have gone or changed.")
    weights: str | None
    is_lost: bool = Field(False, description="Its weights can no longer be had from histopick.")


class Pick(Choice):
    scores: dict[str, float]
    final_epoch: int = Field(
        description="The last checkpoint that has the pick's benchmark scores."
    )
    gain: dict[str, float] = Field(description="Over the final checkpoint; positive is better.")
    candidates: list[Candidate]
    confidence: Confidence | None = None


class Recommendation(Choice):
    run: str | None = Field(
        None,
        description="If it is the best of several runs. Its verdict, gain, interval and trades are "
        "then over the next best run, and the interval is widened to 95% if no third contends.",
    )
    verdict: Verdict = Field(
        description="`clear`: the interval lies above 0. `likely`: a gain is expected, but not "
        "shown. `keep_final`: it is the last checkpoint."
    )
    gain: float = Field(description="The expected mean benchmark gain over the last checkpoint.")
    interval: tuple[float, float] = Field(description="The 90% interval of the gain.")
    tied: list[int] = Field(description="It, and the checkpoints that cannot be told from it.")
    trades: dict[str, float] = Field(
        description="Each benchmark's expected gain; positive is better."
    )
    reason: str
    final_epoch: int = Field(description="The last checkpoint that has the benchmarks' scores.")
    collapse: str | None = Field(None, description="A warning, if the rank metrics show one there.")
    conflict: str | None = Field(None, description="If accuracy and robustness peak apart.")
    sites: dict[str, dict[str, float | None]] = Field(
        {}, description="Its score at each site, for the benchmarks that name sites."
    )
    versus_paper: str | None = Field(
        None, description="Why the paper's all-round pick is another, if it is."
    )


class Standing(Recommendation):
    """A run's own recommendation, and how that stands among those of other runs."""

    axis: Axis
    model: str | None = Field(None, description="Its name, if the run holds a reference model.")
    difference: float = Field(description="From the best run, in expected mean score.")
    difference_interval: tuple[float, float] = Field(description="Its paired interval.")
    table: Columns = Field(description="The metrics that all the runs have alike.")
    stderr: Columns
    floors: dict[str, float] = Field({}, description="The scores of random weights.")

    @property
    def label(self) -> str:
        return self.model or str(self.run)


class Estimate(BaseModel):
    value: float
    low: float | None = Field(None, description="Of the 95% interval; null if no noise is known.")
    high: float | None = None


class ReferenceModel(BaseModel):
    """A model that was scored as the run's checkpoints were."""

    source: str = Field(description="Names it wherever a checkpoint can be given.")
    scores: dict[str, float]
    gain: Estimate = Field(description="In mean score, over the recommended checkpoint.")
    lacking: list[str] = Field([], description="The benchmarks that the gain leaves out.")
    is_stale: bool = Field(False, description="histopick could score it on some of those.")


class Average(ReferenceModel):
    """The mean of some checkpoints' weights."""

    of: list[Literal["last", "around"]] = Field(description="The last, or around the recommended.")
    epochs: list[int]


class StoppedJob(BaseModel):
    job: int
    epoch: int
    state: Literal["failed", "cancelled"]
    error: str | None = None


class Exclusion(BaseModel):
    epoch: int
    reason: str
    picks: list[PickName]


class WorkDone(BaseModel):
    measured: int = Field(description="The checkpoints that have every benchmark's score.")
    checkpoints: int
    share: float = Field(description="Of the forward passes that scoring everything takes.")


class Selection(BaseModel):
    id: int | None = None
    run: str | None = None
    model: str | None = Field(None, description="Its name, if the run holds a reference model.")
    axis: Axis = Field("epoch", description="What the fields named `epoch` count.")
    recommended: Recommendation | None = Field(
        None, description="The checkpoint to use. Null while none has benchmark scores."
    )
    explanation: Explanation | None = Field(None, description="Of the recommendation in its run.")
    picks: dict[PickName, Pick | None] = Field(description="By the paper's algorithm.")
    columns: dict[str, Role]
    kinds: dict[str, ColumnKind] = Field({}, description="Of the columns that are no plain metric.")
    directions: dict[str, Direction] = Field({}, description="Which values are better.")
    excluded: list[Exclusion]
    gaps: dict[str, list[int]] = Field({}, description="Why some epochs lack a benchmark's score.")
    provisional: bool = False
    work: WorkDone | None = Field(None, description="What `--budget auto` has done.")
    stopped: list[StoppedJob] = Field([], description="Its scores lack what these would give.")
    profile: str | None = None
    branch: str | None = Field(
        None, description="What was scored: `student`, `teacher`, a key, or a file's only `model`."
    )
    smooth: bool = False
    advice: Advice = Advice(stop=False, reason="none was asked for")
    notices: list[Notice] = Field([], description="The notes and warnings, each with its code.")
    problems: list[str] = Field([], description="Files and jobs that failed in `evaluate`.")
    table: Columns = Field(description="The metrics that the picks were made from.")
    stderr: Columns = Field({}, description="The standard error of each benchmark's scores.")
    runs: list[Standing] = Field(
        [], description="Of several runs, best first. The other fields are then of the best."
    )
    averages: list[Average] = Field([], description="Those of its checkpoints that were scored.")
    references: list[ReferenceModel] = Field([], description="Other models that were scored alike.")

    @computed_field(description="How to read the confidence.")  # type: ignore[prop-decorator]
    @property
    def notes(self) -> list[str]:
        return [notice.text for notice in self.notices if notice.level == "note"]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        return [notice.text for notice in self.notices if notice.level == "warning"]

    def at(self, epoch: int) -> Position:
        return Position(self.axis, epoch)

    def subject(self, epoch: int) -> str:
        """Name a checkpoint as a reader knows it."""
        return self.model or str(self.at(epoch))

    def title(self, column: str) -> str:
        """Name a column for a table or a chart. A loss and a held-out task need no mark."""
        kind, direction = self.kinds.get(column), self.directions.get(column, "higher")
        votes = self.columns.get(column) != "ignored" or kind == "held_out"
        return column if kind == "loss" else titled(column, direction, votes=votes)

    def as_change(self, column: str, gain: float) -> float:
        """Turn a gain into the change of the score itself, which for an error is a fall."""
        return -gain if self.directions.get(column) == "lower" else gain

    def as_changes(self, column: str, interval: tuple[float, float]) -> list[float]:
        return sorted(self.as_change(column, end) for end in interval)

    def models(self) -> list[ReferenceModel]:
        return [*self.averages, *self.references]

    def value(self, column: str, epoch: int) -> float | None:
        return self.table[column][self.table["epoch"].index(epoch)]

    def change(self, column: str, epoch: int, since: int) -> float | None:
        own, other = self.value(column, epoch), self.value(column, since)
        return None if own is None or other is None else own - other

    def choices(self) -> dict[AliasName, Recommendation | Pick]:
        """Return the recommendation and the picks, as far as there are any."""
        every: list[tuple[AliasName, Recommendation | Pick | None]]
        every = [("recommended", self.recommended), *self.picks.items()]
        return {name: choice for name, choice in every if choice}

    def disown_file(self, epoch: int, why: str, *, has_copy: bool) -> None:
        """Stop naming a file that no longer leads to that checkpoint."""
        for choice in (*self.choices().values(), *self.runs[:1]):
            if choice.epoch == epoch:
                choice.file, choice.is_lost = None, not has_copy
        remedy = (
            "`histopick export` gives the weights that were scored."
            if has_copy
            else "There is no copy. If the weights still exist, evaluate them where they are now, "
            "with this run's name."
        )
        self.notices.append(Notice("stale_file", f"{self.at(epoch).title()}: {why} {remedy}"))

    def floors(self) -> dict[str, float]:
        """Return the scores of random weights, by benchmark."""
        return self.explanation.floors() if self.explanation else {}

    def losses_query(self) -> dict[str, Any] | None:
        """Return what to ask the registry for the explanation's losses, if there may be any."""
        own = self.explanation
        if not own or self.provisional or own.epoch == own.final_epoch:
            return None
        return {"since": own.epoch, "until": own.final_epoch, "column": [*own.benchmarks]}

    def warn_of_unread_losses(self, cause: object) -> None:
        text = f"The classes and sites that lost could not be looked up. {cause}"
        self.notices.append(Notice("unread_losses", text))

    def picks_at(self, epoch: int) -> list[AliasName]:
        return [name for name, choice in self.choices().items() if choice.epoch == epoch]

    def metrics(self) -> dict[str, Role]:
        """Give the columns' roles, without the columns that only describe another one."""
        return {n: role for n, role in self.columns.items() if self.kinds.get(n) != "noise"}

    def voters(self) -> list[str]:
        return [name for name, role in self.columns.items() if role != "ignored"]

    def diagnostics(self) -> list[str]:
        return [name for name in ("stain_stability", "patch_locality") if name in self.table]

    def held_out(self) -> list[str]:
        """Return the scores of the held-out tasks."""
        tasks = (name for name, kind in self.kinds.items() if kind == "held_out")
        return [name for name in tasks if self.columns[name] == "ignored"]
