"""What every checkpoint of a run is evaluated on, and the protocols that follow from it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PositiveFloat,
    field_validator,
    model_validator,
)

from histopick._utils.files import digest_of
from histopick.schemas.common import Name, Reference, Request
from histopick.schemas.readings import ModelChoice
from histopick.schemas.settings import (
    PROFILES,
    EncoderSettings,
    Precision,
    Profile,
    Settings,
    overlaid,
)

BranchName = Literal["student", "teacher"]
Budget = Annotated[int, Field(ge=0, le=10**6)] | Literal["auto"]
RankMetric = Literal["rankme", "lidar", "alpha_req"] | Name  # or a plug-in's

HELD_OUT = "held_out_"  # begins the name of such a task's evaluation, and of its scores


class Benchmark(Request):
    dataset: Reference
    method: Name | None = Field(None, description="By default, it follows from the dataset.")
    settings: dict[str, Any] = Field({}, description="Its own, over those of its method.")
    source: Name | None = Field(
        None, description="Of a held-out task: the benchmark whose heads are tested on it."
    )
    cohort: Reference | None = Field(
        None, description="Then the tested dataset. `dataset` joins it to the benchmark's items."
    )


def _from_dataset_name(value: Any) -> Any:
    return {"dataset": value} if isinstance(value, str) else value


BenchmarkOrDataset = Annotated[
    Benchmark, BeforeValidator(_from_dataset_name, json_schema_input_type=Benchmark | str)
]


class Suite(ModelChoice):
    tiles: Reference | None = Field(None, description="The dataset for the rank metrics.")
    rank_metrics: Annotated[list[RankMetric], Field(min_length=1)] = [
        "rankme",
        "lidar",
        "alpha_req",
    ]
    benchmarks: Annotated[dict[Name, BenchmarkOrDataset], Field(max_length=100)] = {}
    held_out: Annotated[dict[Name, BenchmarkOrDataset], Field(max_length=100)] = Field(
        {}, description="Tasks with no vote, for the picks and the final checkpoint."
    )
    budget: Budget = Field(
        0,
        description="The most checkpoints that get the benchmarks: 0 for all, or `auto` for "
        "as many as settle the answer.",
    )
    profile: Profile = "paper"
    branch: BranchName = "student"
    mpp: list[PositiveFloat] = Field([], description="The µm/px that the run was trained at.")
    config: dict[str, Any] = Field({}, description="Overrides of the profile, as in a config file.")
    is_bfloat16: bool = Field(False, description="Its model was trained so. A GPU then follows.")
    detected: dict[str, Any] = Field(
        {},
        description="The [encoder] settings that the checkpoints' readings correct. The server "
        "keeps them up to date, and `config` overrides them.",
    )

    @field_validator("benchmarks")
    @classmethod
    def _no_reserved_prefix(cls, benchmarks: dict[str, Benchmark]) -> dict[str, Benchmark]:
        for name in benchmarks:
            if f"{name.lower()}_".startswith(("extra_", HELD_OUT)):
                raise ValueError(f"rename {name!r}: that prefix marks scores with no vote")
        return benchmarks

    @model_validator(mode="after")
    def _config_fits(self) -> Self:
        self.settings()
        for name, task in self.tasks().items():
            if task.source and (name in self.benchmarks or task.source not in self.benchmarks):
                raise ValueError(
                    f"only a held-out task can be `from` a benchmark, and {name} names "
                    f"{task.source!r}, where the run has {', '.join(self.benchmarks) or 'none'}"
                )
        return self

    def settings(self) -> Settings:
        """Return the settings without the methods' tables, whichever methods are installed."""
        values = overlaid(PROFILES[self.profile], self.config)
        if self.detected and isinstance(stated := values.get("encoder", {}), dict):
            values["encoder"] = self.detected | {k: v for k, v in stated.items() if v is not None}
        return Settings.checked({k: v for k, v in values.items() if k in Settings.model_fields})

    def with_defaults(self, **settings: Any) -> Self:
        """Fill in those settings wherever its config states none."""
        stated = {key: value for key, value in self.config.items() if value is not None}
        return self.model_copy(update={"config": overlaid(settings, stated)})

    def without_floor(self) -> Self:
        return self.model_copy(update={"config": self.config | {"floor": False}})

    def asks_the_same_as(self, other: "Suite | None") -> bool:
        """Compare what users set, and not what was detected in the checkpoints."""
        return other is not None and self == other.model_copy(update={"detected": self.detected})

    def of_average(self, weights: list[str | None]) -> str:
        """Return a digest of all that an average of a run's checkpoints depends on."""
        encoder = self.settings().encoder.model_dump(mode="json", exclude_none=True)
        return digest_of([weights, self.branch, self.model, self.key, encoder])

    def tasks(self) -> dict[str, Benchmark]:
        """Return the benchmarks and the held-out tasks, by the names of their evaluations."""
        return self.benchmarks | {HELD_OUT + name: task for name, task in self.held_out.items()}

    def settings_of(self, name: str) -> dict[str, Any]:
        """Return a task's own settings, which in external validation are its benchmark's."""
        task = self.tasks()[name]
        return self.benchmarks[task.source].settings if task.source else task.settings

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Return a copy with some datasets under other names."""
        suite = self.model_copy(deep=True)
        suite.tiles = suite.tiles and names.get(suite.tiles, suite.tiles)
        for benchmark in suite.tasks().values():
            benchmark.dataset = names.get(benchmark.dataset, benchmark.dataset)
            benchmark.cohort = benchmark.cohort and names.get(benchmark.cohort, benchmark.cohort)
        return suite

    def dataset_names(self) -> list[str]:
        names = [self.tiles, *(benchmark.dataset for benchmark in self.tasks().values())]
        return list(dict.fromkeys(filter(None, names)))


OF_THE_MODEL = ("branch", "encoder", "model", "key")


class EvaluationSpec(BaseModel):
    """All that changes a score, apart from the weights."""

    method: str
    version: int
    settings: dict[str, Any]
    seed: int
    data: str
    branch: BranchName
    precision: Precision
    encoder: EncoderSettings
    model: str | None = None  # these two serve for a file that was uploaded as it is
    key: str | None = None
    folds: bool | None = None  # its groups are so few that they are tested in turn
    details: str | None = None  # the digest of the items' sites and other columns, if they count

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump(mode="json", exclude_none=True))

    def measurement(self) -> dict[str, Any]:
        """Leave out what describes the model, so that the rest says whether two runs' scores
        compare.
        """
        return {key: value for key, value in self if key not in OF_THE_MODEL and value is not None}


class Scoring(Request):
    """What reading a method's results takes. It is stored, since the method may be removed."""

    role: Literal["classification", "segmentation", "other", "rank"]
    score: Name = Field(description="The one that votes.")
    direction: Literal["higher", "lower", "near_one"]
    extras: list[Name]

    @model_validator(mode="after")
    def _gains_have_a_sign(self) -> Self:
        if self.direction == "near_one" and self.role != "rank":
            raise ValueError("only a rank metric can be best near one")
        return self

    def metric_names(self, evaluation: str, *, is_extra: bool) -> dict[str, str]:
        """Return the name in a run's table of each score."""
        extras = {score: f"extra_{evaluation}_{score}" for score in self.extras}
        prefix = "extra_" if is_extra else ""
        main = evaluation if self.role == "rank" else f"{prefix}{evaluation}_{self.score}"
        return {self.score: main, **extras}


class Evaluation(BaseModel):
    """One rank metric or benchmark of a suite."""

    name: str
    dataset: str
    protocol: EvaluationSpec
    scoring: Scoring
    votes: bool
    is_held_out: bool
    sample_of: str | None = Field(None, description="The benchmark that it screens candidates for.")
    work: dict[str, int] = Field(
        description="Forward passes of a tile, by stage. Evaluations of one dataset share a stage. "
        "The stages' names may change."
    )

    @property
    def protocol_digest(self) -> str:
        return self.protocol.digest

    @property
    def decides(self) -> bool:
        """Tell whether the recommendation waits for it."""
        return self.scoring.role != "rank" and bool(self.votes or self.sample_of)

    @property
    def metric_names(self) -> dict[str, str]:
        return self.scoring.metric_names(self.name, is_extra=not (self.votes or self.is_held_out))
