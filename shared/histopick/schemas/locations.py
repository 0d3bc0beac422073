"""Where a user's checkpoint file lay, and whether it is still the one that was read."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from histopick._utils.files import state_of
from histopick._utils.text import printable
from histopick.schemas.common import Digest, FileName, Request

Condition = Literal["unchanged", "changed", "gone", "out_of_sight"]
PathText = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]+$")]


class Location(Request):
    path: PathText
    shards: Annotated[list[FileName], Field(max_length=10_000)] = []  # their names, beside it
    state: Digest = Field(description="Of the files' sizes, times and inodes.")
    host: FileName | None = Field(description="Null for the machine of an embedded home.")

    @classmethod
    def of(cls, path: Path, shards: Sequence[Path], *, is_embedded: bool) -> Self | None:
        """Note where a file lies, or return None if its path is no text that could be stored."""
        if printable(text := str(path.absolute())) != text:
            return None
        host = None if is_embedded else socket.gethostname()
        names, state = [shard.name for shard in shards], state_of([path, *shards])
        return cls.checked({"path": text, "shards": names, "state": state, "host": host})

    def files(self) -> list[Path]:
        return [Path(self.path), *(Path(self.path).parent / name for name in self.shards)]

    def condition(self) -> Condition:
        """Return the file's condition, as this machine sees it."""
        is_home = self.host in (None, socket.gethostname())
        try:
            try:
                return "unchanged" if state_of(self.files()) == self.state else "changed"
            except (FileNotFoundError, NotADirectoryError):
                return "gone" if is_home or Path(self.path).parent.exists() else "out_of_sight"
        except OSError:
            return "out_of_sight"

    def staleness(self) -> str | None:
        """Say why the file must not be named as that of its checkpoint, if so."""
        return {
            "gone": f"{self.path} has been deleted or moved since it was read.",
            "changed": f"{self.path} has changed since it was read, so it may hold other weights.",
        }.get(self.condition())
