"""Score a share of a run's checkpoints, with no database or lock that another node sees."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from histopick._utils.files import remove_abandoned
from histopick._utils.text import counted
from histopick.client import Client, PrivateClient
from histopick.errors import NotFoundError
from histopick.render import Selection
from histopick.schemas.common import Notice
from histopick.schemas.selections import PickName
from histopick.workflows.execution import ExecutionOptions
from histopick.workflows.planning import RunPlan
from histopick.workflows.submission import NoEpochError, submit, wait_and_select

_PREFIX = "histopick-shard-"


@contextmanager
def shard_client(like: Client | None) -> Iterator[Client]:
    """Open a home in the temporary folder, and delete it afterwards."""
    remove_abandoned(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"))
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as home, PrivateClient(Path(home)) as client:
        if isinstance(like, Client):
            client.api.reporter = like.api.reporter
        try:
            yield client
        except NotFoundError as error:
            raise NotFoundError(f"{error} A shard has no home, so give it paths.") from None


def score_share(client: Client, plans: Iterable[RunPlan], execution: ExecutionOptions) -> Selection:
    """Score every Nth checkpoint of the runs, and return a selection that picks nothing."""
    number, count = execution.shard or (0, 1)
    problems, taken, seen = [], 0, 0
    for plan in plans:
        scan, first = plan.scan, (number - seen) % count
        seen += len(scan.files)
        scan.files, scan.is_a_share = scan.files[first::count], True
        taken += len(scan.files)
        plan.draft.leave_out_held_out()  # only the picks get those
        if first:  # the shard with a run's first file scores its floor
            plan.draft.suite = plan.draft.suite.without_floor()
        if scan.files and plan.draft.suite.dataset_names():
            try:
                problems += wait_and_select(client.api, submit(client, plan, execution)).problems
            except NoEpochError:
                client.api.reporter.note("Files without an epoch are left to the gathering.")
    note = (
        f"Shard {number}/{count} had {counted(taken, 'checkpoint')}, and its results are "
        f"in {execution.results}. Gather them with the same command, without --shard."
    )
    return Selection(
        picks=dict.fromkeys(get_args(PickName)),
        columns={},
        excluded=[],
        provisional=True,
        notices=[Notice("shard", note, "note")],
        problems=problems,
        table={"epoch": []},
    )
