"""Where a sweep reads its weights, computes and leaves its results. None of it changes a score."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import StrictBool, field_validator

from histopick.client.api import Api
from histopick.devices import usable_devices
from histopick.errors import InputError, from_os_error
from histopick.evaluation.drafting import absolute
from histopick.evaluation.result_files import ResultFiles
from histopick.memo import Memo
from histopick.schemas.common import Request
from histopick.schemas.settings import Pool


class Placement(Request):
    in_place: StrictBool | None = None  # None: as the run's checkpoints are
    devices: str | int | list[str | int] | None = None
    results: Path | None = None
    shard: tuple[int, int] | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """From the arguments of a function that has one for each field."""
        placement = cls.checked({name: arguments[name] for name in cls.model_fields})
        if placement.shard and not placement.results:
            raise InputError("A shard needs --results DIR, a folder that every node can reach.")
        return placement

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
        """Gives the number of workers."""
        given = [name for name, value in self if value is not None and value is not False]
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
