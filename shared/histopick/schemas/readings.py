"""Where a checkpoint file lay, how it is to be read, and what reading it took for granted."""

import json
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt

from histopick._utils.files import digest_of, state_of
from histopick._utils.text import printable
from histopick.schemas.common import Digest, FileName, Notice, Request
from histopick.schemas.settings import EncoderSettings

# A run keeps the version that it began with, so that its files keep their digests.
# Version 1 takes no settings from the file itself, or from its trainer's config.
READER_VERSION = 2
RANDOM_VERSION = 2  # raise it when an architecture would get other random weights
Settings = Annotated[dict[FileName, JsonValue], Field(max_length=20)]
Condition = Literal["unchanged", "changed", "gone", "out_of_sight"]
PathText = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]+$")]


def is_features(label: str) -> bool:
    return label.lower().endswith(".npz")


def _model(text: str) -> str:
    kind, _, name = text.partition(":")
    module, _, function = name.partition(":")
    is_function = all(map(str.isidentifier, [*module.split("."), *function.split(".")]))
    if not (is_function if kind == "py" else kind in ("timm", "hf") and name and ":" not in name):
        raise ValueError("must be timm:NAME, hf:OWNER/NAME or py:MODULE:FUNCTION")
    return text


ModelName = Annotated[FileName, AfterValidator(_model)]


class ModelChoice(Request):
    model: ModelName | None = Field(None, description="The architecture, if files name none.")
    key: FileName | None = Field(None, description="Where the encoder lies in a file.")

    def reading_options(self, version: int = READER_VERSION) -> "ReadOptions":
        return ReadOptions(model=self.model, key=self.key, version=version)


class ReadOptions(ModelChoice):
    version: int = READER_VERSION
    base: str | None = (
        None  # the file that an adapter is merged into, if it is not the one it names
    )

    def with_base(self, base: Path | None) -> "ReadOptions":
        return self.model_copy(update={"base": str(base.absolute())}) if base else self


NO_OPTIONS = ReadOptions()


class Reading(ModelChoice):
    source: Digest | None = Field(None, description="Of the file's size, times and inode.")
    architecture: Digest | None = None
    shape: Annotated[str, Field(max_length=4096)] | None = Field(
        None, description="In words, what every checkpoint of one training has in common."
    )
    base: str | None = Field(
        None, max_length=4096, description="Of an adapter: the file it adapts."
    )
    branches: list[Literal["student", "teacher"]] = Field([], description="Those that it holds.")
    holds_features: bool = Field(False, description="It is a file of features, with no model.")
    is_bfloat16: bool = Field(False, description="It was trained so, and may overflow float16.")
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

    def floor(self, file: str | None) -> str | None:
        """Name its architecture's random weights. They are made anew each time, and not stored."""
        has_a_model = self.architecture and not (self.holds_features or is_features(file or ""))
        return digest_of(["random", RANDOM_VERSION, self.architecture]) if has_a_model else None

    def overlaps_in_part(self, other: "Reading") -> bool:
        """Tell whether one holds only some of the other's branches, as a saved teacher does."""
        fewer, more = sorted(({*self.branches}, {*other.branches}), key=len)
        return bool(fewer) and fewer < more

    @classmethod
    def of(cls, fields: Mapping[str, Any], architectures: object) -> "Reading":
        notes = [printable(note)[:1000] for note in fields["notes"]]
        document = {**fields, "notes": notes[:50], "architecture": digest_of(architectures)}
        return cls.checked(json.dumps(document).encode())

    def in_doubt(self, overrides: EncoderSettings | None = None) -> dict[str, JsonValue]:
        """Give the assumed settings that the user should check."""
        given = self.outdated | (overrides.model_dump(exclude_none=True) if overrides else {})
        return {k: v for k, v in self.assumed.items() if k in self.doubts and k not in given}

    def notices(
        self, overrides: EncoderSettings | None = None, last: "Reading | None" = None
    ) -> Iterator[Notice]:
        """Yield what its user must know. `last` is of the run's most trained checkpoint."""
        yield from (Notice("reading", note) for note in self.notes)
        doubts = self.in_doubt(overrides)
        if last and "heads" not in last.assumed:
            doubts.pop("heads", None)
        if settings := ", ".join(f"{k} = {json.dumps(value)}" for k, value in doubts.items()):
            yield Notice(
                "assumed_settings",
                f"The checkpoint does not state these, so they are assumed: {settings}. If one is "
                "wrong, set it under [encoder] in a --config file, or in Python's `config`.",
            )

    def warnings(
        self, overrides: EncoderSettings | None = None, last: "Reading | None" = None
    ) -> list[str]:
        return [notice.text for notice in self.notices(overrides, last)]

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


class Location(Request):
    path: PathText
    shards: Annotated[list[FileName], Field(max_length=10_000)] = []  # their names, beside it
    state: Digest = Field(description="Of the files' sizes, times and inodes.")
    host: FileName | None = Field(description="Null for the machine of an embedded home.")

    @classmethod
    def of(cls, path: Path, shards: Sequence[Path], *, is_embedded: bool) -> Self | None:
        """Note where a file lies, or return None if its path is no text that could be stored."""
        if printable(text := str(path.absolute())) != text:
            return None
        host = None if is_embedded else socket.gethostname()
        names, state = [shard.name for shard in shards], state_of([path, *shards])
        return cls.checked({"path": text, "shards": names, "state": state, "host": host})

    def files(self) -> list[Path]:
        return [Path(self.path), *(Path(self.path).parent / name for name in self.shards)]

    def condition(self) -> Condition:
        """Return the file's condition, as this machine sees it."""
        is_home = self.host in (None, socket.gethostname())
        try:
            try:
                return "unchanged" if state_of(self.files()) == self.state else "changed"
            except (FileNotFoundError, NotADirectoryError):
                return "gone" if is_home or Path(self.path).parent.exists() else "out_of_sight"
        except OSError:
            return "out_of_sight"

    def staleness(self) -> str | None:
        """Say why the file must not be named as that of its checkpoint, if so."""
        return {
            "gone": f"{self.path} has been deleted or moved since it was read.",
            "changed": f"{self.path} has changed since it was read, so it may hold other weights.",
        }.get(self.condition())
