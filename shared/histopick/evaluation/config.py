"""A config, from a file or a mapping, with a table for each installed method."""

import os
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import create_model

from histopick.errors import InputError, from_os_error
from histopick.evaluation.methods import installed, method_named
from histopick.schemas.settings import (
    COMMAND_TABLES,
    PROFILES,
    Profile,
    RepeatSettings,
    SampleSettings,
    Settings,
    overlaid,
)

Config = Mapping[str, Any] | str | os.PathLike[str]


@cache
def settings_model() -> type[Settings]:
    tables: dict[str, Any] = {
        method.section or name: (method.settings, method.settings())
        for name, method in installed().items()
    }
    model: type[Settings] = create_model("Settings", __base__=Settings, **tables)
    return model


def resolve(profile: Profile, overrides: Mapping[str, Any], source: object = None) -> Settings:
    """Return a profile with a config's values laid over it."""
    quick = {m.section or n: m.quick for n, m in installed().items() if profile == "quick"}
    return settings_model().checked(overlaid(overlaid(quick, PROFILES[profile]), overrides), source)


def section_of(settings: Settings, name: str) -> SampleSettings:
    """Return a method's settings, with its own repeats or, if it is cheap, the config's."""
    method = method_named(name)
    section: SampleSettings = getattr(settings, method.section or name)
    if not isinstance(section, RepeatSettings):
        return section
    repeats = section.repeats or (settings.repeats if method.is_cheap else None)
    return section.model_copy(update={"repeats": None if repeats == 1 else repeats})


def evaluation_config(config: Config | None) -> dict[str, Any] | None:
    """Read and check a config, and leave out a file's tables for other commands."""
    if config is None:
        return None
    if isinstance(config, Mapping):
        values, source = dict(config), "config"
    else:
        values = {k: v for k, v in _read(config).items() if k not in COMMAND_TABLES}
        source = os.fspath(config)
    resolve("paper", values, source)
    return values


def command_table(path: Path | None, name: str) -> dict[str, Any]:
    evaluation_config(path)  # a misspelt table, or a key outside it, must not pass for no setting
    table = _read(path).get(name, {}) if path else {}
    if not isinstance(table, dict):
        raise InputError(f"{path}: {name} must be a table, headed [{name}].")
    return table


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise from_os_error(error, path) from None
    except ValueError as error:
        raise InputError(f"{path} is not a UTF-8 TOML file: {error}.") from None
