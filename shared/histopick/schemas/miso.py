"""MISO: what to generate and train, and the report card."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, model_validator

from histopick.errors import InputError
from histopick.schemas.common import Digest, FileName, Label, Request
from histopick.schemas.settings import Count, Pool, Profile, Seed
from histopick.schemas.suites import BranchName

Scenario = Literal["EVP", "DSP", "MD", "EVSP", "GSP", "FM", "MISO-2"]
Network = Literal["vgg_att", "vgg19"]
MapName = Literal["ppm", "pcm", "ssm", "sam", "cam"]

Side = Annotated[int, Field(ge=100, le=14_000)]
BEST_RULE_CAVEAT = "That rule is the best of six on the test images, so its figures are optimistic."


class MisoSettings(Request):
    """The defaults are the authors', for MISO-1."""

    scenario: Scenario
    seed: Seed = 0
    shapes: Annotated[int, Field(ge=2, le=1000)] = 24
    sides: tuple[Side, Side] = (2000, 7000)  # of the procedural shapes' images
    fit: Side = 3000  # the user's bitmaps are enlarged up to this, and MISO-2's images shrunk to it
    enlarge: Annotated[int, Field(ge=1, le=10)] | None = None  # in place of `fit`, for bitmaps
    mask_bounds: tuple[float, float] | None = None  # of a bitmap's luminance; None: above Otsu's
    split_by_shape: bool = False

    patch: Annotated[int, Field(ge=32, le=448, multiple_of=2)] = 96
    unfiltered: bool = False
    published_maps: bool = False

    network: Network = "vgg_att"
    width: Annotated[float, Field(ge=1 / 64, le=1)] = 1
    global_offset: bool = True  # the untrained term of VGG-Att's attention map
    epochs: Annotated[int, Field(ge=0, le=1000)] = 10
    batch: Annotated[Count, Field(ge=2)] = 36
    learning_rate: PositiveFloat = 5e-4
    early_stopping: bool = False
    patience: Count = 3

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if any(pair and pair[0] > pair[1] for pair in (self.sides, self.mask_bounds)):
            raise ValueError("sides and mask_bounds give the lower value first")
        return self


_MISO_2 = {"patch": 224, "epochs": 20, "batch": 7, "fit": 3072}
_QUICK = {
    "sides": (400, 640),
    "fit": 480,
    "patch": 32,
    "width": 1 / 16,
    "epochs": 3,
    "batch": 36,
    "learning_rate": 2e-3,
}


class MisoImage(Request):
    """One of the user's: a bitmap or, with a label, an image for MISO-2."""

    name: FileName
    digest: Digest
    label: Label | None = None
    subject: Label | None = None


class MisoRequest(Request):
    scenario: Scenario
    profile: Profile = "paper"
    config: dict[str, Any] = Field({}, description="Overrides of the profile.")
    images: Annotated[list[MisoImage], Field(max_length=10_000)] = []
    weights: Digest | None = Field(None, description="An encoder to freeze, in place of a VGG.")
    branch: BranchName = "student"
    model: Label | None = Field(None, description="What to call that encoder.")
    pool: Pool | None = None

    @model_validator(mode="after")
    def _config_fits(self) -> Self:
        self.settings()
        return self

    def settings(self) -> MisoSettings:
        return miso_settings(self.scenario, self.profile, self.config)


def miso_settings(scenario: str, profile: str, config: Mapping[str, Any]) -> MisoSettings:
    if profile not in ("paper", "quick"):
        raise InputError(f"The profile must be paper or quick, not {profile!r}.")
    layers: list[Mapping[str, Any]] = [
        _MISO_2 if scenario == "MISO-2" else {},
        _QUICK if profile == "quick" else {},
        config,
    ]
    values = {key: value for layer in layers for key, value in layer.items()}
    return MisoSettings.checked(values | {"scenario": scenario}, "miso")


class Summary(BaseModel):
    mean: float | None
    interval: float | None = Field(description="1.96 standard errors, either way.")
    images: int


class Ranking(BaseModel):
    auroc: float | None
    auprc: float | None
    ap: float | None
    accuracy: float | None


class ImageRanking(Ranking):
    """Those of the rule with the best AUROC."""

    rule: str
    rules: dict[str, Ranking]


class Example(BaseModel):
    name: str
    image: str
    maps: dict[MapName, tuple[str, str]] = Field(description="The files of each and of its truth.")


class ReportCard(BaseModel):
    model: str
    settings: MisoSettings
    training_patches: int
    test_patches: int
    test_images: int
    losses: list[float]
    patch: Ranking
    image: ImageRanking
    maps: dict[MapName, dict[str, Summary]]
    examples: list[Example]
    warnings: list[str]
