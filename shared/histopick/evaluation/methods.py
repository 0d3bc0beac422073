"""A rank metric or a benchmark, those that are installed, and their tables in a config."""

import logging
import math
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from pydantic import create_model

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.datasets.splits import Partition, repeated_splits, warnings_of
from histopick.errors import InputError, from_os_error
from histopick.schemas.datasets import TILE_SIZE, DatasetKind, Index, Manifest
from histopick.schemas.selections import Direction, Role
from histopick.schemas.settings import (
    COMMAND_TABLES,
    PROFILES,
    Profile,
    RepeatSettings,
    SampleSettings,
    Settings,
    SplitSettings,
    overlaid,
)
from histopick.schemas.suites import Scoring
from histopick.scores.outcome import Outcome

GROUP = "histopick.methods"
CLASS_TOKENS = "class tokens"  # the one stage of work that stored features can serve
PATCH_TOKENS = "patch tokens"

Variants = Iterable[tuple[str, Any, float | None]]  # the name, settings and µm/px of each
Config = Mapping[str, Any] | str | os.PathLike[str]


def embeds_all(settings: SampleSettings, manifest: Manifest) -> dict[str, int]:
    """Return the work of one pass over a method's sample."""
    shards = manifest.shards_for(settings.tiles)
    if manifest.kind in ("nuclei", "masks"):
        tiles = (
            s.count * math.prod(math.ceil(side / TILE_SIZE) for side in s.size) for s in shards
        )
        return {PATCH_TOKENS: sum(tiles)}
    return {"slides" if manifest.kind == "slides" else CLASS_TOKENS: sum(s.count for s in shards)}


def _only_itself(name: str, settings: Any, manifest: Manifest) -> Variants:
    return [(name, settings, manifest.mpp)]


def _check_splits(index: Index, settings: SampleSettings, seed: int) -> list[str]:
    splits = repeated_splits(index, settings, seed) if isinstance(settings, SplitSettings) else []
    return warnings_of(splits)


@dataclass(frozen=True)
class Method:
    """A rank metric or a benchmark. A package lists it under the entry points `histopick.methods`.

        >>> from histopick.plugins import Method, Outcome
        >>> def spread(task, settings):
        ...     return Outcome({"spread": task.class_tokens(settings.tiles).std()})
        >>> Method("rank", spread, "spread").direction
        'higher'

    Args:
        role: `rank`, or a benchmark's `classification`, `segmentation` or `other`.
        runner: Takes a `Task` and the settings, and gives an `Outcome`. A server's API has no
            torch or scikit-learn, so name a function that needs them as `module:function`.
        score: The one of the outcome's scores that votes.
        direction: Whether `higher`, `lower` or `near_one` is better.
        extras: Other scores, which are kept and have no vote.
        votes: False for a diagnostic, which is only shown.
        by_site: Whether it gives `score` the index's sites. The worst one's score is then kept.
        reads_columns: Whether it reads the index's `sites` or `attributes` for anything else.
        settings: The fields of its table in a config file. A subclass of `SampleSettings`.
        section: That table's name, if it is not the method's.
        quick: The settings that differ in the `quick` profile.
        is_cheap: Whether it is repeated as often as the config's `repeats` says.
        version: Raise it when the same input would get another score.
        kinds: The datasets that a benchmark takes.
        work: Gives its forward passes by stage, from its settings and a dataset's manifest.
        check: Takes a dataset's index, the settings and the seed, before any costly work. It
            raises `InputError` if the data cannot serve, and otherwise gives warnings.
        splits: Takes the same, and gives the items that each of its heads is trained and validated
            on. By default that is `repeated_splits`. External validation trains on the same.
        outcomes: If it predicts columns and not classes: takes the index and the settings, and
            gives those columns' numbers by name. External validation reads each cohort with it.
        variants: Gives the evaluations that one dataset makes, if they are several.
    """

    role: Role
    runner: str | Callable[[Any, Any], Outcome]
    score: str
    _: KW_ONLY
    direction: Direction = "higher"
    extras: tuple[str, ...] = ()
    votes: bool = True
    by_site: bool = False
    reads_columns: bool = False
    settings: type[SampleSettings] = SampleSettings
    section: str | None = None
    quick: Mapping[str, Any] = field(default_factory=dict)
    is_cheap: bool = True
    version: int = 1
    kinds: tuple[DatasetKind, ...] = ("classes",)
    work: Callable[[Any, Manifest], dict[str, int]] = embeds_all
    check: Callable[[Index, Any, int], list[str]] = _check_splits
    splits: Callable[[Index, Any, int], list[Partition]] = repeated_splits
    outcomes: Callable[[Index, Any], dict[str, Array]] | None = None
    variants: Callable[[str, Any, Manifest], Variants] = _only_itself

    def __post_init__(self) -> None:
        if not (isinstance(self.settings, type) and issubclass(self.settings, SampleSettings)):
            raise InputError("A method's settings must be a subclass of SampleSettings.")
        self.settings.checked(self.quick, "Its quick profile")
        self.settings.checked({}, "Each of its settings needs a default")
        scoring_of(self)


def scoring_of(method: Method) -> Scoring:
    return Scoring.checked({name: getattr(method, name) for name in Scoring.model_fields})


def installed() -> dict[str, Method]:
    return _load()[0]


def method_named(name: str, *, is_rank: bool | None = None) -> Method:
    """Find an installed method. `is_rank` says that it must be a rank metric, or a benchmark."""
    methods, failures = _load()
    fitting = {n: m for n, m in methods.items() if is_rank in (None, m.role == "rank")}
    if name in fitting:
        return fitting[name]
    raise InputError(
        failures.get(name)
        or f"There is no {'rank metric' if is_rank else 'method'} {name!r}. The installed ones "
        f"are: {truncated_list(fitting, 20)}. A plug-in must be installed on the client, the "
        "server and the workers."
    )


@cache
def _load() -> tuple[dict[str, Method], dict[str, str]]:
    """Load the methods.

    A plug-in that fails stops only itself, and none takes the place of a built-in method.
    """
    methods: dict[str, Method] = {}
    failures = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda e: (not _is_built_in(e), e.name)):
        try:
            methods[entry.name] = _admitted(entry.name, entry.load(), methods)
        except Exception as error:
            if _is_built_in(entry):
                raise
            failures[entry.name] = f"The plug-in {entry.name} ({entry.value}) is left out: {error}"
            logging.getLogger("histopick").warning(failures[entry.name])
    return methods, failures


def _is_built_in(entry: EntryPoint) -> bool:
    return entry.module.startswith("histopick.")


def _admitted(name: str, method: object, known: Mapping[str, Method]) -> Method:
    if not isinstance(method, Method):
        raise InputError("it is not a histopick.plugins.Method.")
    if name in known:
        raise InputError("another method has its name.")
    section, owners = method.section or name, {m.section or n: m for n, m in known.items()}
    owner = owners.get(section, method)
    is_shared_alike = (owner.settings, owner.quick) == (method.settings, method.quick)
    if section in (*Settings.model_fields, *COMMAND_TABLES) or not is_shared_alike:
        raise InputError(f"the config's [{section}] is taken. Give it another `section`.")
    return method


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


def section_of(
    settings: Settings, name: str, own: Mapping[str, Any] | None = None
) -> SampleSettings:
    """Return a method's settings, with its own repeats or, if it is cheap, the config's.

    `own` are those of one benchmark, which go before the method's.
    """
    method = method_named(name)
    section: SampleSettings = getattr(settings, method.section or name)
    if own:
        section = section.checked(
            overlaid(section.model_dump(), own), f"A suite's settings of {name}"
        )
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
        values = {k: v for k, v in read_toml(config).items() if k not in COMMAND_TABLES}
        source = os.fspath(config)
    resolve("paper", values, source)
    return values


def command_table(path: Path | None, name: str) -> dict[str, Any]:
    evaluation_config(path)  # a misspelt table, or a key outside it, must not pass for no setting
    table = read_toml(path).get(name, {}) if path else {}
    if not isinstance(table, dict):
        raise InputError(f"{path}: {name} must be a table, headed [{name}].")
    return table


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise from_os_error(error, path) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not a UTF-8 TOML file: {error}.") from None
