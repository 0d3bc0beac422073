"""DINO pre-training. The defaults are the paper's."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from histopick.schemas.common import Digest, Epoch, Reference, Request
from histopick.schemas.runs import CheckpointUpdate
from histopick.schemas.settings import Count, Precision, Seed, Width

ModelName = Literal["vit_tiny", "vit_small", "vit_base"]
PATCH = 16


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1] <= 1:
        raise ValueError("must be the least and the largest share of the area, up to 1")
    return bounds


Chance = Annotated[float, Field(ge=0, le=1)]
Epochs = Annotated[int, Field(ge=0, le=10**6)]
CropScale = Annotated[tuple[float, float], AfterValidator(_ascending)]
CropSize = Annotated[int, Field(ge=1, le=1024)]


class ModelSettings(Request):
    model: ModelName = "vit_small"
    experts: Annotated[int, Field(ge=0, le=4096)] = 0
    registers: Annotated[int, Field(ge=0, le=256)] = 4


class CropSettings(Request):
    global_size: CropSize = 224
    global_scale: CropScale = (0.4, 1.0)
    local_count: Annotated[int, Field(ge=0, le=64)] = 4
    local_size: CropSize = 96
    local_scale: CropScale = (0.05, 0.4)
    flip: Chance = 0.5
    jitter: Chance = 0.8
    brightness: Chance = 0.4
    contrast: Chance = 0.4
    saturation: Chance = 0.2
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    greyscale: Chance = 0.01
    solarise: Chance = 0.5  # of the second global crop


class Init(Request):
    """The weights that a run began with. `train --init` fills it in, and saves them as step 0."""

    digest: Digest
    architecture: dict[str, JsonValue]


class TrainSettings(ModelSettings):
    init: Init | None = None  # its architecture replaces `model`, `experts` and `registers`
    epochs: Annotated[Epochs, Field(ge=1)] = 250
    batch: Count = 256  # tiles in a step, over all processes
    seed: Seed = 0
    crops: CropSettings = CropSettings()

    prototypes: Annotated[int, Field(ge=2, le=2**20)] = 8192
    hidden: Width = 2048
    bottleneck: Width = 256
    frozen_epochs: Epochs = 1  # of the prototypes
    head_epochs: Epochs = 0  # in which the encoder is frozen

    learning_rate: PositiveFloat = 1e-4  # for a batch of 256
    final_learning_rate: NonNegativeFloat = 1e-6
    warm_up_epochs: Epochs = 10
    clip: PositiveFloat = 0.3
    weight_decay: NonNegativeFloat = 0.04
    final_weight_decay: NonNegativeFloat = 0.4
    weight_decay_epochs: Epochs = 30

    teacher_momentum: Chance = 0.992
    teacher_temperature: PositiveFloat = 0.01
    final_teacher_temperature: PositiveFloat = 0.04
    temperature_epochs: Epochs = 30
    student_temperature: PositiveFloat = 0.1
    centre_momentum: Chance = 0.99
    precision: Precision | None = None  # None: float16 on a GPU, float32 on a CPU

    # These do not change what is learnt, so a run may resume with other values.
    save_every: Count = 5
    micro_batch: Count = 128  # the most tiles that a process takes at once
    loaders: Annotated[int, Field(ge=0, le=256)] | None = None  # processes that augment
    stop_on_advice: bool = False

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        for name in ("warm_up_epochs", "head_epochs"):
            if getattr(self, name) >= self.epochs:
                raise ValueError(f"{name} ({getattr(self, name)}) must be less than epochs")
        patch = self.init.architecture.get("patch") if self.init else PATCH
        for name in ("global_size", "local_size"):
            if not (isinstance(patch, int) and patch > 0) or getattr(self.crops, name) % patch:
                raise ValueError(f"crops.{name} must be a multiple of {patch}, the patch's side")
        if (
            max(self.teacher_temperature, self.final_teacher_temperature)
            >= self.student_temperature
        ):
            raise ValueError("the teacher's temperatures must be below the student's")
        return self

    def recipe(self) -> dict[str, Any]:
        """Return the settings that the weights depend on."""
        free = {"save_every", "micro_batch", "loaders", "stop_on_advice"}
        unused = set(ModelSettings.model_fields) if self.init else {"init"}
        # A checkpoint's digest covers its recipe, so a newer setting is left out until it is used.
        newer = set() if self.head_epochs else {"head_epochs"}
        return self.model_dump(mode="json", exclude=free | unused | newer)


class TrainingRequest(Request):
    tiles: Reference = Field(description="The dataset to train on.")
    settings: TrainSettings = TrainSettings()
    queue: bool = Field(True, description="As a job of the train pool, and not by the caller.")


class TrainingInfo(BaseModel):
    dataset: int
    settings: TrainSettings
    step: int = Field(description="The one that it would resume from.")
    steps: int
    state: str | None
    finished: bool
    job: int | None


class SavedCheckpoint(CheckpointUpdate):
    epoch: Epoch


class TrainingUpdate(Request):
    """Where a trainer has got to. Its checkpoint is recorded in the same transaction."""

    previous: Digest | None = Field(description="The state that this one follows.")
    state: Digest
    step: Epoch
    checkpoint: SavedCheckpoint | None = None
    finished: bool = False
