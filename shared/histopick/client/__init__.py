"""The client of the REST API, whether that is a shared server's or embedded in this process."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from histopick._utils.environment import Environment
from histopick._utils.reporting import new_reporter
from histopick.checkpoints.files import CheckpointFile
from histopick.client.api import Api
from histopick.client.connection import Connection
from histopick.client.run import Run
from histopick.client.spool import Spool
from histopick.client.weights import stored_checkpoint
from histopick.encoders import factories
from histopick.errors import ConflictError, InputError
from histopick.schemas.runs import RunCreate, RunSummary

__all__ = ["Client", "Run"]


class Client:
    """A connection to a lab's server or, with none, to one that it embeds in this process.

        >>> with histopick.Client() as other:
        ...     other.run("luad").name
        'luad'

    Args:
        url: By default, `HISTOPICK_URL`.
        token: By default, `HISTOPICK_TOKEN`.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        given: dict[str, Any] = {"url": url, "token": token}
        self._connect(Environment(**{name: value for name, value in given.items() if value}))

    def _connect(self, environment: Environment) -> None:
        self.api = Api(Connection(environment), environment.home, new_reporter())
        self._spool = Spool(self.api)
        factories.trust_home(environment.home)

    def run(self, name: str, *, create: bool = True) -> Run:
        """Return your team's run of that name, which is made if it is new.

            >>> client.run("luad", create=False).name
            'luad'

        Args:
            name: Or `TEAM/NAME`, for another team's lab-wide run.
            create: If false, it is never made, and may be another team's.
        """
        if not isinstance(name, str):
            raise InputError(f"A run's name must be text, not {type(name).__name__}.")

        def find() -> RunSummary:
            if create and "/" not in name and self.api.own_run(name) is None:
                with suppress(ConflictError):  # another rank of the same training job was first
                    self.api.http.send("POST", "/runs", RunCreate(name=name))
            return self.api.run(name)

        return self._opened(self.api.remembered(["run", name], RunSummary, find))

    def runs(self) -> list[Run]:
        """Return your team's runs, and those that other teams share.

        >>> "luad" in [run.name for run in client.runs()]
        True
        """
        return [*map(self._opened, self.api.runs())]

    def _opened(self, found: RunSummary) -> Run:
        may_log = self._spool.identity.role != "reader" and found.own
        return Run(self.api, self._spool, found.id, found.name, may_log)

    def flush(self) -> None:
        """Return when the server has every logged epoch. Raises if it is down or refused one.

        >>> client.flush()
        """
        self._spool.flush()

    def close(self) -> None:
        """Send what is still logged, and stop an embedded server. A `with` block does it too.

        >>> histopick.Client().close()
        """
        self._spool.close()
        self.api.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PrivateClient(Client):
    """Embedded in a home of its own, whatever the environment says."""

    def __init__(self, home: Path) -> None:
        self._connect(Environment(home=home, url=None))


def in_default_registry(run: str, which: str) -> CheckpointFile:
    """Return what `RUN@which` stands for, where there is no client at hand."""
    with Client() as client:
        return stored_checkpoint(client.api, run, which)
