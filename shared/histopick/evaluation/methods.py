"""A rank metric or a benchmark, and those that are installed."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from histopick._utils.text import truncated_list
from histopick.datasets.splits import repeated_splits, warnings_of
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE, DatasetKind, Index, Manifest
from histopick.schemas.selections import Direction, Role
from histopick.schemas.settings import COMMAND_TABLES, SampleSettings, Settings, SplitSettings
from histopick.schemas.suites import Scoring
from histopick.scores.outcome import Outcome

GROUP = "histopick.methods"
CLASS_TOKENS = "class tokens"  # the one stage of work that stored features can serve
PATCH_TOKENS = "patch tokens"

Variants = Iterable[tuple[str, Any, float | None]]  # the name, settings and µm/px of each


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
