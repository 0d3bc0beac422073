"""`evaluate --watch`"""

import time
from typing import NoReturn

from histopick.client import Client, Run
from histopick.client.watching import Watcher
from histopick.errors import UnavailableError, counted
from histopick.schemas.runs import RunInfo
from histopick.schemas.selections import SelectionRequest
from histopick_cli.conclusion import conclude, show

POLL_SECONDS = 3.0


def watch(
    client: Client, run: Run, sources: list[str], idle: float | None, as_json: bool
) -> NoReturn:
    """Until Ctrl-C, or until no file has changed for `idle` seconds."""
    api, watcher = client.api, Watcher(client.api, run.id, sources)
    api.reporter.status(f"Watching {', '.join(sources)}. Ctrl-C ends it, and prints the picks.")
    changed_at, said = time.monotonic(), ""
    try:
        while True:
            try:
                if watcher.poll():
                    changed_at = time.monotonic()
                elif idle is not None and time.monotonic() - changed_at > idle:
                    break
                status = _status(api.run_info(run.id))
            except UnavailableError as error:
                status = str(error)
            if status != said:
                api.reporter.status(said := status)
            if api.http.embedded:
                api.http.embedded.check()
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        selection = api.select(SelectionRequest(run=run.id, allow_empty=True))
        show(selection, list(watcher.problems.values()), as_json)
    conclude(client, run, list(watcher.problems.values()), as_json)


def _status(run: RunInfo) -> str:
    facts = [counted(run.checkpoints, "checkpoint"), f"{counted(run.jobs_left, 'job')} left"]
    aliases = [("recommended", run.recommended), *sorted(run.picks.items())]
    facts += [f"{name} is {run.axis} {epoch}" for name, epoch in aliases if epoch is not None]
    stop = f" You can stop training: {run.advice.reason}." if run.advice and run.advice.stop else ""
    return f"{', '.join(facts)}.{stop}"
