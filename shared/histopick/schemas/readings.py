"""How a checkpoint file is to be read, and what reading it took for granted."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue

from histopick.files import digest_of
from histopick.schemas.common import Digest, FileName, Request
from histopick.schemas.settings import EncoderSettings
from histopick.text import printable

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
        """These fields alone, of a subclass."""
        return ReadOptions(model=self.model, key=self.key)


NO_OPTIONS = ReadOptions()


class Reading(ReadOptions):
    source: Digest | None = Field(None, description="Of the file's size, times and inode.")
    architecture: Digest | None = None
    assumed: Settings = Field({}, description="The [encoder] settings that nothing stated.")
    outdated: Settings = Field({}, description="Those that a new run would read otherwise.")
    notes: Annotated[list[Annotated[str, Field(max_length=10_000)]], Field(max_length=50)] = []

    @classmethod
    def of(cls, fields: Mapping[str, Any], architectures: object) -> "Reading":
        notes = [printable(note)[:1000] for note in fields["notes"]]
        document = {**fields, "notes": notes[:50], "architecture": digest_of(architectures)}
        return cls.checked(json.dumps(document).encode())

    def warnings(self, overrides: EncoderSettings | None = None) -> list[str]:
        """All that its user must know. `overrides` are no longer assumed."""
        given = overrides.model_dump(exclude_none=True) if overrides else {}
        warnings = list(self.notes)
        if assumed := _as_toml(self.assumed, given | self.outdated):
            warnings.append(
                f"The checkpoint does not state these, so they are assumed: {assumed}. If one is "
                "wrong, set it under [encoder] in a --config file, or in Python's `config`."
            )
        if outdated := _as_toml(self.outdated, given):
            warnings.append(
                f"This run's files now read differently, with {outdated}. The run goes on as it "
                "began, so its scores may be wrong. To correct them, evaluate the files as a new "
                "run" + ("." if "model" in self.outdated else ", or set that under [encoder].")
            )
        return warnings


def _as_toml(settings: Mapping[str, Any], but: Mapping[str, Any]) -> str:
    return ", ".join(f"{k} = {json.dumps(v)}" for k, v in settings.items() if k not in but)
