"""The `HISTOPICK_*` variables that the library reads."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from platformdirs import user_cache_path, user_data_path
from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from histopick.errors import InputError, LimitError


class Variables(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="HISTOPICK_", env_ignore_empty=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            variable = f"HISTOPICK_{problem['loc'][0]}".upper()
            raise InputError(f"{variable}: {problem['msg']}.") from None


class Environment(Variables):
    home: Path = Field(default_factory=lambda: user_data_path("histopick"))
    data: Path = Field(default_factory=lambda: user_cache_path("histopick") / "datasets")
    data_mirror: str | None = Field(None, repr=False)
    url: str | None = None
    token: str | None = Field(None, repr=False)
    default_pool: Literal["cpu", "gpu"] | None = None  # None: gpu if this machine has a usable one
    gpu_memory_bytes: PositiveInt | None = None  # the most for a computing process
    retry_seconds: NonNegativeFloat = 120  # how long a client waits out an outage

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    def token_for_url(self) -> str | None:
        """Give the token that was set, or else that of this home's server on this machine."""
        if self.token or not self.url:
            return self.token
        with suppress(OSError, ValueError):
            url = urlsplit(self.url)
            if url.hostname in ("127.0.0.1", "localhost", "::1"):
                return serving_token_file(self.home, url.port or 80).read_text()
        return None


def serving_token_file(home: Path, port: int) -> Path:
    """Name the file in which `histopick serve` leaves its token for the home's own commands."""
    return home / "serving" / f"{port}.token"


class Limits(Variables):
    max_checkpoint_bytes: PositiveInt = 32 * 10**9
    max_table_bytes: PositiveInt = 200 * 10**6
    max_unpacked_bytes: PositiveInt = 500 * 10**9
    max_json_bytes: PositiveInt = 10 * 10**6
    max_image_pixels: PositiveInt = 200 * 10**6
    max_name_characters: PositiveInt = 200


@cache
def limits() -> Limits:
    return Limits()


def check_limit(setting: str, amount: int, subject: object) -> None:
    """Refuse `subject` if `amount` is past the limit of that name."""
    limit = getattr(limits(), setting)
    if amount > limit:
        unit = setting.rpartition("_")[2]
        raise LimitError(
            f"{subject} is over the limit of {limit:,} {unit}. "
            f"Set HISTOPICK_{setting.upper()} to raise it."
        )


def cores() -> int:
    """Count the cores that this process may use, which under Slurm are not all of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
