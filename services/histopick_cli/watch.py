"""`evaluate --watch`"""

import time

from histopick.client import Client
from histopick.client.rescoring import why_scored_again
from histopick.client.watching import Watcher
from histopick.errors import InputError, UnavailableError
from histopick.schemas.runs import RunInfo
from histopick.schemas.selections import Selection, SelectionRequest
from histopick.text import counted
from histopick.workflows.preparation import Prepared
from histopick.workflows.sweep import settle, stopped_jobs

POLL_SECONDS = 3.0


def follow(client: Client, prepared: Prepared, sources: list[str], idle: float | None) -> Selection:
    """Until Ctrl-C, or until no file has changed for `idle` seconds."""
    if prepared.draft.suite.budget:
        raise InputError(
            "A budget would be spent on the first epochs. With --watch, use --budget 0."
        )
    suite, run = prepared.draft.register(), client.run(prepared.name)
    stopped, info = stopped_jobs(client.api, run.id), client.api.put_suite(run.id, suite)
    asked = info.suite
    for note in [*info.warnings, *why_scored_again(prepared.existing, info)]:
        client.api.reporter.note_once(note)
    api, scan = client.api, prepared.scan
    watcher = Watcher(api, run.id, sources, scan.asked_axis, scan.in_place, scan.start)
    api.reporter.status(f"Watching {', '.join(sources)}. Ctrl-C ends it, and prints the picks.")
    changed_at, said, pool = time.monotonic(), "", None
    try:
        while True:
            try:
                if watcher.poll():
                    changed_at = time.monotonic()
                elif idle is not None and time.monotonic() - changed_at > idle:
                    break
                status = _status(info := api.run_info(run.id))
                pool = info.pool
            except UnavailableError as error:
                status = str(error)
            if status != said:
                api.reporter.status(said := status)
            api.check_workers(pool)
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        selection = api.select(SelectionRequest(run=run.id, allow_empty=True))
        return selection.model_copy(update={"problems": list(watcher.problems.values())})
    return settle(client, run, list(watcher.problems.values()), retry=stopped, suite=asked)


def _status(run: RunInfo) -> str:
    facts = [counted(run.checkpoints, "checkpoint"), f"{counted(run.jobs_left, 'job')} left"]
    aliases = [("recommended", run.recommended), *sorted(run.picks.items())]
    facts += [f"{name} is {run.axis} {epoch}" for name, epoch in aliases if epoch is not None]
    stop = f" You can stop training: {run.advice.reason}." if run.advice and run.advice.stop else ""
    return f"{', '.join(facts)}.{stop}"
