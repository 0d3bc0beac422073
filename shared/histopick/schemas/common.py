"""Field types and base classes of the API's documents."""

import unicodedata
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from histopick._utils.environment import check_limit
from histopick.errors import InputError
from histopick.schemas.invalid import describe_invalid

MAX_EPOCH = 2**53  # a step may stand in for the epoch; JSON numbers are exact up to here
MAX_VALUE = 1e100  # so that differences stay finite
MAX_ID = 2**31 - 1

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


DETAIL_HEADER = "X-Problem-Detail"  # for the answer to HEAD, which has no body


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
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Epoch = Annotated[int, Field(ge=0, le=MAX_EPOCH)]
Value = Annotated[float, Field(ge=-MAX_VALUE, le=MAX_VALUE, strict=True)]
Id = Annotated[int, Field(ge=1, le=MAX_ID)]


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
