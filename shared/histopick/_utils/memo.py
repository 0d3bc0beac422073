"""What the client remembers about files it has already read. Safe to delete."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from histopick._utils.files import atomic_write, digest_of

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Memo:
    folder: Path

    def get(self, key: object, model: type[M]) -> M | None:
        try:
            return model.model_validate_json((self.folder / digest_of(key)).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def put(self, key: object, value: BaseModel) -> None:
        with atomic_write(self.folder / digest_of(key)) as file:
            file.write(value.model_dump_json().encode())
