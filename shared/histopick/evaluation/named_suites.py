"""Suites of benchmarks: the paper's, eva's, or a lab's own file."""

import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from histopick._utils.text import listed
from histopick.datasets import fetching, public
from histopick.errors import InputError
from histopick.evaluation.methods import read_toml
from histopick.schemas.common import Name, Request


class Entry(Request):
    # A path from the suite's file, a public dataset, or a registered one.
    dataset: Annotated[str, Field(min_length=1)]
    method: Name | None = None
    settings: dict[str, Any] = {}


Entries = dict[
    Name, Annotated[Entry, BeforeValidator(lambda v: {"dataset": v} if isinstance(v, str) else v)]
]


class NamedSuite(Request):
    benchmarks: Entries
    held_out: Entries = {}

    @field_validator("benchmarks", "held_out")
    @classmethod
    def _plain_names(cls, entries: Entries) -> Entries:
        for name in (name for name in entries if ":" in name):
            raise ValueError(f"give {name!r} a plain name, and its method as `method`")
        return entries


def _of(method: str | None, *datasets: public.PublicDataset) -> NamedSuite:
    return NamedSuite(benchmarks={d.name: Entry(dataset=d.name, method=method) for d in datasets})


SUITES = {
    "paper": _of(None, public.MHIST, public.CRC, public.BACH, public.PANNUKE, public.MONUSEG),
    "eva": _of(
        "eva",
        public.BACH,
        public.BREAKHIS,
        public.CRC,
        public.GLEASON,
        public.MHIST,
        public.PATCH_CAMELYON,
    ),
}


def load_suite(
    source: str,
    only: Collection[str] | None,
    data: Path | None,
    given: Mapping[str, Mapping[str, Any]],
) -> NamedSuite:
    """Give a suite with its datasets' paths, or say how to get those that are missing.

    `given` are the caller's own benchmarks and held-out tasks. A bare name gives one of the suite's
    other data. With a method, or in the other part, it takes that one's place.
    """
    file = None if source.lower() in SUITES else Path(source).expanduser()
    if file and not file.is_file():
        raise InputError(f"A suite is {', '.join(SUITES)} or a TOML file, and {source!r} is none.")
    suite = NamedSuite.checked(read_toml(file), file) if file else SUITES[source.lower()]
    suite = suite.model_copy(deep=True)
    wanted = {*suite.benchmarks, *suite.held_out}
    if only:
        wanted = {_name_in(name, sorted(wanted)) for name in only}
    missing: dict[str, public.PublicDataset] = {}
    replaced = {key.partition(":")[0] for tasks in given.values() for key in tasks}
    for kind, part in suite:
        for name, entry in [*part.items()]:
            beside = file and file.parent / Path(entry.dataset).expanduser()
            if name in given[kind]:
                entry.dataset = given[kind][name]
            elif name not in wanted or name in replaced:
                del part[name]
            elif beside and beside.exists():
                entry.dataset = str(beside.absolute())
            elif dataset := public.find(entry.dataset):
                entry.dataset = str(folder := fetching.folder_of(dataset, data))
                missing |= {} if fetching.is_there(folder) else {dataset.name: dataset}
    if missing:
        raise InputError(_how_to_get([*missing.values()], data))
    return suite


def _name_in(typed: str, names: list[str]) -> str:
    spellings = {typed.strip().lower(), (known := public.find(typed)) and known.name}
    for name in names:
        if name.lower() in spellings:
            return name
    raise InputError(f"--only {typed}: the suite has {listed(names, 20)}.")


def _how_to_get(missing: list[public.PublicDataset], data: Path | None) -> str:
    lines = [f"The suite lacks {listed((d.name for d in missing), 10)}."]
    if names := [dataset.name for dataset in missing if dataset.files]:
        lines.append(
            shlex.join(
                ["histopick", "dataset", "fetch", *names, *["--data", str(data)] * bool(data)]
            )
        )
        lines[-1] = f"Run: {lines[-1]}"
    lines += [fetching.by_hand(d, fetching.folder_of(d, data)) for d in missing if not d.files]
    return "\n".join([*lines, "Or take only the others, with --only."])
