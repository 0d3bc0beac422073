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
from histopick.schemas.readings import ReadOptions
from histopick.schemas.settings import (
    DEFAULT_PRECISION,
    DEFAULT_REPEATS,
    PROFILES,
    EncoderSettings,
    Pool,
    Precision,
    Profile,
    Settings,
    overlaid,
)

BranchName = Literal["student", "teacher"]
RankMetric = Literal["rankme", "lidar", "alpha_req"] | Name  # or a plug-in's

HELD_OUT = "held_out_"  # begins the name of such a task's evaluation, and of its scores


class Benchmark(Request):
    dataset: Reference
    method: Name | None = Field(None, description="By default, it follows from the dataset.")


def _from_dataset_name(value: Any) -> Any:
    return {"dataset": value} if isinstance(value, str) else value


BenchmarkOrDataset = Annotated[
    Benchmark, BeforeValidator(_from_dataset_name, json_schema_input_type=Benchmark | str)
]


class Suite(ReadOptions):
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
    budget: Annotated[int, Field(ge=0, le=10**6)] = Field(
        0, description="The most checkpoints that get the benchmarks; 0 for all."
    )
    profile: Profile = "paper"
    branch: BranchName = "student"
    mpp: list[PositiveFloat] = Field([], description="The µm/px that the run was trained at.")
    config: dict[str, Any] = Field({}, description="Overrides of the profile, as in a config file.")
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

    def with_pinned_defaults(
        self, pool: Pool, repeats: int | None = None, *, mixed_precision: bool = True
    ) -> tuple[Self, Precision]:
        """Fill in what a run decides once, and keeps even when our defaults change."""
        precision = self.settings().precision or DEFAULT_PRECISION[pool]
        decoder = {"mixed_precision": mixed_precision and precision != "float32"}
        return self.with_defaults(repeats=repeats or DEFAULT_REPEATS, nuclei=decoder), precision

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

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Return a copy with some datasets under other names."""
        suite = self.model_copy(deep=True)
        suite.tiles = suite.tiles and names.get(suite.tiles, suite.tiles)
        for benchmark in suite.tasks().values():
            benchmark.dataset = names.get(benchmark.dataset, benchmark.dataset)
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

    def metric_names(self, evaluation: str, votes: bool) -> dict[str, str]:
        """Return the name in a run's table of each score."""
        extras = {score: f"extra_{evaluation}_{score}" for score in self.extras}
        prefix = "" if votes or evaluation.startswith(HELD_OUT) else "extra_"
        main = evaluation if self.role == "rank" else f"{prefix}{evaluation}_{self.score}"
        return {self.score: main, **extras}


class Evaluation(BaseModel):
    """One rank metric or benchmark of a suite."""

    name: str
    dataset: str
    protocol: EvaluationSpec
    scoring: Scoring
    votes: bool
    work: dict[str, int] = Field(
        description="Forward passes of a tile, by stage. Evaluations of one dataset share a stage. "
        "The stages' names may change."
    )
