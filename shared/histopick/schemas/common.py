"""Field types and base classes of the API's documents."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from histopick._utils.environment import check_limit
from histopick._utils.text import listed, truncated_list
from histopick.errors import InputError

MAX_EPOCH = 2**53  # a step may stand in for the epoch; JSON numbers are exact up to here
MAX_VALUE = 1e100  # so that differences stay finite
MAX_ID = 2**31 - 1
Axis = Literal["epoch", "step"]
T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
VERSION_HEADER = "X-Histopick-Version"
DETAIL_HEADER = "X-Problem-Detail"  # for the answer to HEAD, which has no body
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Epoch = Annotated[int, Field(ge=0, le=MAX_EPOCH)]
Value = Annotated[float, Field(ge=-MAX_VALUE, le=MAX_VALUE, strict=True)]
Id = Annotated[int, Field(ge=1, le=MAX_ID)]


def describe_invalid(
    problems: Iterable[Mapping[str, Any]], model: type[BaseModel] | None = None
) -> str:
    """Describe pydantic's validation errors. With the model, it suggests fields too."""
    lines = []
    for problem in problems:
        field = ".".join(str(part) for part in problem["loc"] if part not in ("body", "[key]"))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = f"no such field; {_nearest(problem['loc'], model)}"
        lines.append(f"{field}: {message}" if field else message)
    return truncated_list(lines, separator="; ")


def _nearest(place: Sequence[Any], model: Any) -> str:
    *tables, key = map(str, place)
    for table in tables:
        model = getattr(_fields(model).get(table), "annotation", None)
    if not (valid := list(_fields(model))):
        return "check its spelling"
    # A key may be spelt rightly, and only lack its table.
    below = [f"{name}.{key}" for name in valid if key in _fields(_fields(model)[name].annotation)]
    if near := difflib.get_close_matches(key.lower(), valid) or below:
        return f"the nearest {'is' if len(near) == 1 else 'are'} {listed(near)}"
    return f"the fields are {listed(valid, 30)}"


def _fields(model: Any) -> dict[str, Any]:
    return getattr(model, "model_fields", {})


def _printable(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("must not hold control characters")
    return text


def _label(text: str) -> str:
    check_limit("max_name_characters", len(text), "The name")
    if not text or text != text.strip():
        raise ValueError("must not be empty, or begin or end with a space")
    return _printable(text)


def _name(text: str) -> str:
    if "/" in text or "\\" in text or text in (".", ".."):
        raise ValueError("must not look like a path")
    return _label(text)


def _file_name(text: str) -> str:
    if ".." in text.replace("\\", "/").split("/"):
        raise ValueError("must not hold `..`")
    return _printable(text)


def _reference(text: str) -> str:
    for part in text.split("/", 1):
        _name(part or "/")
    return text


Reference = Annotated[str, AfterValidator(_reference)]  # NAME, or TEAM/NAME
Label = Annotated[str, AfterValidator(_label)]
Name = Annotated[str, AfterValidator(_name)]
FileName = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_file_name)]


@dataclass(frozen=True)
class Notice:
    """A sentence for the user. Programs read its code, which stays when the wording changes."""

    code: str
    text: str
    level: Literal["warning", "note"] = "warning"

    def about(self, subject: str) -> "Notice":
        """Begin the text with the name of what it concerns, such as one of several runs."""
        return Notice(self.code, f"{subject}: {self.text}", self.level)


@dataclass(frozen=True)
class Position:
    """A checkpoint's place in its run. It prints itself as `epoch 5` or `step 5000`."""

    axis: Axis
    number: int

    def __str__(self) -> str:
        return f"{self.axis} {self.number}"

    def title(self) -> str:
        return str(self).capitalize()


class Request(BaseModel):
    """What a user sends: unknown fields and non-finite numbers are mistakes."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Any, source: object = None) -> Self:
        """Validate Python values, or JSON as bytes, and raise `InputError` on a mistake."""
        try:
            if isinstance(values, bytes):
                return cls.model_validate_json(values)
            return cls.model_validate(values)
        except ValidationError as error:
            prefix = f"{source}: " if source else ""
            raise InputError(prefix + describe_invalid(error.errors(), cls)) from None


def from_reply(model: type[M], document: Any) -> M:
    """Parse a reply, in which an unknown field, even of a request, only means a newer server."""
    return model.model_validate(document, extra="ignore")


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: int | None = Field(description="Pass as `after` for the next page; null on the last.")


class Named(Request):
    name: Name


class Parts(Request):
    parts: Annotated[list[Digest], Field(min_length=1, max_length=10_000)]
