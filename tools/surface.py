"""The public surface, a line for each promise. As a script, it adds the new ones to the list."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer

import histopick
from histopick.environment import Limits
from histopick.evaluation.config import settings_model
from histopick.schemas.miso import MisoSettings
from histopick.schemas.training import TrainSettings
from histopick_cli.main import app
from histopick_cli.server import api_schema
from histopick_store.settings import StoreSettings

PROMISED = Path(__file__).parents[1] / "tests/promises/surface.txt"
MADE_BY_HISTOPICK = (histopick.Run, histopick.plugins.Task)


def surface() -> set[str]:
    lines = {*_routes(), *_command(typer.main.get_command(app), "histopick")}
    lines |= {line for name, thing in public_objects() for line in _python(name, thing)}
    lines |= {
        f"variable HISTOPICK_{name.upper()}"
        for m in (StoreSettings, Limits)
        for name in m.model_fields
    }
    schemas = dict(api_schema()["components"]["schemas"])
    for config in (settings_model(), TrainSettings, MisoSettings):
        schemas |= {config.__name__: (schema := config.model_json_schema())} | schema.get(
            "$defs", {}
        )
    lines |= {line for name, schema in schemas.items() for line in _fields(name, schema)}
    return {re.sub(r"-(Input|Output)\b", "", line) for line in lines}  # pydantic's, and not ours


def promised() -> set[str]:
    return set(PROMISED.read_text().splitlines())


def _routes() -> Iterator[str]:
    for path, operations in api_schema()["paths"].items():
        for method, operation in operations.items():
            route = f"route {path} {method.upper()}"
            for parameter in operation.get("parameters", []):
                if parameter["in"] == "query":
                    yield from _value(
                        f"{route} ?{parameter['name']}", parameter["schema"], parameter["required"]
                    )
            replies = {code: reply for code, reply in operation["responses"].items() if code < "4"}
            for side, body in {"takes": operation.get("requestBody"), **replies}.items():
                if body:
                    yield f"{route} {side}"
                    for content in body.get("content", {}).values():
                        yield from (f"{route} {side} {kind}" for kind in _kinds(content["schema"]))


def _fields(name: str, schema: dict[str, Any]) -> Iterator[str]:
    for field, value in schema.get("properties", {}).items():
        yield from _value(f"field {name}.{field}", value, field in schema.get("required", ()))


def _value(name: str, schema: dict[str, Any], is_required: bool) -> Iterator[str]:
    yield from (f"{name} {kind}" for kind in _kinds(schema))
    if not is_required:
        yield f"{name} optional"


def _kinds(schema: dict[str, Any]) -> list[str]:
    if "anyOf" in schema:
        return [kind for each in schema["anyOf"] for kind in _kinds(each)]
    if isinstance(inner := schema.get("items") or schema.get("additionalProperties"), dict):
        return [f"{schema['type']} of {kind}" for kind in _kinds(inner)]
    named = schema.get("$ref", "").rpartition("/")[2] or schema.get("type", "any")
    return [f"= {value}" for value in schema.get("enum", ())] or [named]


def _command(command: Any, name: str) -> Iterator[str]:
    yield f"command {name}"
    for parameter in command.params:
        choices = _choices(get_type_hints(command.callback)[parameter.name])
        for flag in parameter.opts:
            yield f"command {name} {flag}"
            yield from (f"command {name} {flag} = {c}" for c in choices)
            if not parameter.required:
                yield f"command {name} {flag} optional"
            if parameter.default:
                yield f"command {name} {flag} default {parameter.default}"
    for word, below in getattr(command, "commands", {}).items():
        yield from _command(below, f"{name} {word}")


def _choices(annotation: object) -> list[object]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def public_objects(name: str = "histopick", thing: object = histopick) -> Iterator[tuple[str, Any]]:
    yield name, thing
    if isinstance(thing, ModuleType):
        for member in thing.__all__:
            yield from public_objects(f"{name}.{member}", getattr(thing, member))
    elif isinstance(thing, type):
        for member, value in vars(thing).items():
            is_made_by_users = member == "__init__" and thing not in MADE_BY_HISTOPICK
            is_a_field = member in getattr(thing, "__dataclass_fields__", ())
            is_a_hook = member.startswith("on_")  # a trainer's, and not ours to promise
            if (
                inspect.isfunction(value)
                and not (is_a_field or is_a_hook)
                and (is_made_by_users or not member.startswith("_"))
            ):
                yield f"{name}.{member}", value


def _python(name: str, thing: Any) -> Iterator[str]:
    yield f"python {name}"
    parameters = inspect.signature(thing).parameters if inspect.isfunction(thing) else {}
    for place, parameter in enumerate(parameters.values()):
        argument = f"python {name}({parameter.name})"
        if parameter.name != "self":
            yield argument if parameter.kind is parameter.KEYWORD_ONLY else f"{argument} at {place}"
        if parameter.default is not parameter.empty:
            yield f"{argument} optional"
            if parameter.default and isinstance(parameter.default, int | float | str):
                yield f"{argument} default {parameter.default}"


if __name__ == "__main__":
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())))
