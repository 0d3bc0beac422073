"""How a checkpoint file is to be read, and what reading it took for granted."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt

from histopick._utils.files import digest_of
from histopick._utils.text import printable
from histopick.schemas.common import Digest, FileName, Request
from histopick.schemas.settings import EncoderSettings

# A run keeps the version that it began with, so that its files keep their digests.
# Version 1 takes no settings from the file itself, or from its trainer's config.
READER_VERSION = 2


def _model(text: str) -> str:
    kind, _, name = text.partition(":")
    module, _, function = name.partition(":")
    is_function = all(map(str.isidentifier, [*module.split("."), *function.split(".")]))
    if not (is_function if kind == "py" else kind in ("timm", "hf") and name and ":" not in name):
        raise ValueError("must be timm:NAME, hf:OWNER/NAME or py:MODULE:FUNCTION")
    return text


ModelName = Annotated[FileName, AfterValidator(_model)]
Settings = Annotated[dict[FileName, JsonValue], Field(max_length=20)]


class ReadOptions(Request):
    model: ModelName | None = Field(None, description="The architecture, if files name none.")
    key: FileName | None = Field(None, description="Where the encoder lies in a file.")

    def reading_options(self) -> "ReadOptions":
        """Return these fields alone, of a subclass."""
        return ReadOptions(model=self.model, key=self.key)


NO_OPTIONS = ReadOptions()


class Reading(ReadOptions):
    source: Digest | None = Field(None, description="Of the file's size, times and inode.")
    architecture: Digest | None = None
    assumed: Settings = Field({}, description="The [encoder] settings that nothing has shown.")
    doubts: Annotated[list[FileName], Field(max_length=20)] = Field(
        ["heads", "mean", "std"], description="Those that may well be wrong, if they are assumed."
    )
    corrections: Annotated[dict[FileName, Settings], Field(max_length=20)] = Field(
        {}, description="By branch, the settings that were found to be other than the stored ones."
    )
    is_examined: bool = Field(False, description="Its weights were looked at for their heads.")
    passed_on: Settings | None = Field(
        None, description="Of a run's start: what it shows, and the later files may not."
    )
    outdated: Settings = Field({}, description="Those that a new run would read otherwise.")
    prefix_positions: NonNegativeInt | None = Field(
        None, description="The rows of a ViT's position embedding that are not the patches'."
    )
    notes: Annotated[list[Annotated[str, Field(max_length=10_000)]], Field(max_length=50)] = []

    @classmethod
    def of(cls, fields: Mapping[str, Any], architectures: object) -> "Reading":
        notes = [printable(note)[:1000] for note in fields["notes"]]
        document = {**fields, "notes": notes[:50], "architecture": digest_of(architectures)}
        return cls.checked(json.dumps(document).encode())

    def in_doubt(self, overrides: EncoderSettings | None = None) -> dict[str, JsonValue]:
        """Give the assumed settings that the user should check."""
        given = self.outdated | (overrides.model_dump(exclude_none=True) if overrides else {})
        return {k: v for k, v in self.assumed.items() if k in self.doubts and k not in given}

    def warnings(
        self, overrides: EncoderSettings | None = None, last: "Reading | None" = None
    ) -> list[str]:
        """List what its user must know. `last` is of the run's most trained checkpoint."""
        doubts = self.in_doubt(overrides)
        if last and "heads" not in last.assumed:
            doubts.pop("heads", None)
        if not doubts:
            return [*self.notes]
        settings = ", ".join(f"{name} = {json.dumps(value)}" for name, value in doubts.items())
        return [
            *self.notes,
            f"The checkpoint does not state these, so they are assumed: {settings}. If one is "
            "wrong, set it under [encoder] in a --config file, or in Python's `config`.",
        ]

    def corrections_of(self, branch: str) -> dict[str, JsonValue]:
        """Give the settings that make that branch, or a file's only one, the model that it is."""
        own = self.corrections.get(branch, next(iter(self.corrections.values()), {}))
        return {k: v for k, v in self.outdated.items() if k in EncoderSettings.model_fields} | own

    def with_evidence_of(self, live: "Reading") -> "Reading":
        """Add what the trainer's live model showed, which goes before what the weights suggest."""
        assumed = {name: value for name, value in self.assumed.items() if name in live.assumed}
        corrections = {
            branch: {k: v for k, v in self.corrections.get(branch, {}).items() if k in live.assumed}
            | live.corrections.get(branch, {})
            for branch in self.corrections | live.corrections
        }
        return self.model_copy(update={"assumed": assumed, "corrections": corrections})


def detected_in(
    readings: Sequence[Reading], branch: str, before: Mapping[str, Any]
) -> dict[str, Any]:
    """Settle one set of corrections for a whole run, from its readings in the order of training.

    The last checkpoint that shows a setting decides it, since the first ones hardly show their
    heads. Failing that the start does, since a fine-tune has its settings, and then `before`.
    """
    detected = dict(before)
    for reading in readings:
        if reading.passed_on is None:
            detected = {name: value for name, value in detected.items() if name in reading.assumed}
        detected |= reading.corrections_of(branch)
    for name, value in readings[-1].assumed.items() if readings else ():
        if (inherited := (readings[0].passed_on or {}).get(name, value)) != value:
            detected[name] = inherited
        if name in readings[-1].doubts and any(
            reading.assumed.get(name, value) != value for reading in readings
        ):
            detected.setdefault(name, value)  # a release changed its guess in the middle of the run
    return detected
