"""Settings of servers and workers."""

from pathlib import Path

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from histopick._utils.environment import Environment
from histopick.errors import InputError

_S3 = ("s3_endpoint", "s3_access_key", "s3_secret_key")


class StoreSettings(Environment):
    database_url: str | None = Field(None, repr=False)  # None: SQLite in the home
    broker_url: str | None = Field(None, repr=False)
    s3_endpoint: str | None = None  # None: a folder in the home
    s3_bucket: str = "histopick"
    s3_region: str | None = None  # None: the store is asked
    s3_access_key: str | None = None
    s3_secret_key: str | None = Field(None, repr=False)

    scaler_url: str | None = Field(None, repr=False)  # of the role that may only count jobs
    selection_url: str | None = None  # for a dashboard on its own; None: as HISTOPICK_URL

    lease_seconds: PositiveFloat = 60
    stall_seconds: PositiveFloat = 3600
    max_job_losses: PositiveInt = 3
    poll_seconds: PositiveFloat = 15  # how long a lost wake-up can keep a job waiting
    request_seconds: PositiveFloat = 30
    cache_bytes: PositiveInt = 50 * 10**9
    blob_grace_seconds: NonNegativeFloat = 24 * 3600
    blob_capacity_bytes: PositiveInt | None = None  # only for the alert: S3 does not tell
    require_gpu: bool = False
    results: Path | None = None  # a folder where workers also look for results, and write them
    pulse_file: Path | None = None  # a worker touches it while it lives, for a probe to see

    @property
    def database_path(self) -> Path:
        return self.home / "histopick.db"

    @property
    def cache(self) -> Path:
        return self.home / "cache"

    def require(self, *names: str) -> None:
        if missing := [f"HISTOPICK_{name.upper()}" for name in names if not getattr(self, name)]:
            raise InputError(f"A shared platform also needs {', '.join(missing)}.")

    def require_all_stores(self) -> None:
        """Refuse half a shared platform, which would leave blobs or jobs where others cannot see
        them.
        """
        if self.database_url or self.broker_url or self.s3_endpoint:
            self.require("database_url", "broker_url", *_S3)
