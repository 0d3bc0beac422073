"""Why a document does not fit its schema, in a line."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from histopick._utils.text import listed, truncated_list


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
