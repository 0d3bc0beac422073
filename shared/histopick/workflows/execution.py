"""The options that say how `evaluate` does its work. None of them changes a score."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, field_validator

from histopick._utils.devices import usable_devices
from histopick._utils.files import Memo, as_path, as_paths
from histopick.client.api import Api
from histopick.errors import InputError, from_os_error
from histopick.evaluation.drafting import absolute
from histopick.evaluation.result_files import ResultFiles
from histopick.schemas.common import Axis, Request
from histopick.schemas.settings import Pool

LOCAL_ONLY = ("in_place", "devices", "results", "shard")


class ExecutionOptions(Request):
    """The options of `evaluate` that are no part of the suite. Its docstring describes them."""

    init: str | None = None
    axis: Axis | None = None
    in_place: StrictBool | None = None  # None: as the run's checkpoints are
    devices: str | int | list[str | int] | None = None
    results: Path | None = None
    shard: tuple[int, int] | None = None
    average: int | None = None
    log_to: list[str] = []
    watch: StrictBool = False
    idle: Annotated[float, Field(ge=0)] | None = None
    dry_run: StrictBool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick these options from the arguments of `evaluate`, and check them."""
        given = {name: arguments[name] for name in cls.model_fields}
        init, log_to, average = given["init"], given["log_to"], given["average"]
        if average is not None and not (type(average) is int and average >= 2):
            raise InputError(f"An average is of 2 checkpoints or more, and not of {average!r}.")
        given["init"] = None if init is None else as_path(init, "The start")
        given["log_to"] = [] if log_to is None else as_paths(log_to, "A tracker")
        options = cls.checked(given)
        if options.shard and not options.results:
            raise InputError("A shard needs --results DIR, a folder that every node can reach.")
        if (options.watch and options.results) or (options.shard and options.dry_run):
            raise InputError("--watch takes no --results, and --dry-run no --shard.")
        return options

    @field_validator("results")
    @classmethod
    def _absolute(cls, folder: Path | None) -> Path | None:
        return folder and absolute(folder)

    @field_validator("shard", mode="before")
    @classmethod
    def _from_text(cls, shard: object) -> object:
        text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if shard is not None and not (found and int(found[1]) < int(found[2])):
            raise ValueError(f"must be I/N, with I from 0 to N - 1, such as 0/4, and is {text!r}")
        return found and found.groups()

    @property
    def names_gpus(self) -> bool:
        return self.devices is not None and "cpu" not in str(self.devices).lower()

    @contextmanager
    def applied(self, api: Api) -> Iterator[int]:
        """Start a worker on each of the devices, and yield how many there are."""
        values = {name: getattr(self, name) for name in LOCAL_ONLY}
        given = [name for name, value in values.items() if value is not None and value is not False]
        if given and not api.http.embedded:
            raise InputError(
                f"--{given[0].replace('_', '-')} is for a home on this machine, and HISTOPICK_URL "
                "names a server, which has its own workers and storage. Leave out one of the two."
            )
        if not api.http.embedded or (self.devices is None and self.results is None):
            yield 1
            return
        devices, problems = ([], []) if self.devices is None else usable_devices(self.devices)
        for problem in problems:
            api.reporter.note(f"{problem} The others go on without it.")
        pool: Pool | None = ("gpu" if devices[0].gpu else "cpu") if devices else None
        if self.results and not self.shard:
            # The pool sets the precision, so a login node must gather as the GPUs computed.
            pool = ResultFiles(self.results).usual_pool() or pool
        api.shared_memo = Memo(_made(self.results) / "memo") if self.results else None
        try:
            with api.http.embedded.working(devices, pool, self.results):
                yield len(devices) or 1
        finally:
            api.shared_memo = None


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise from_os_error(error, folder) from None
    return folder
