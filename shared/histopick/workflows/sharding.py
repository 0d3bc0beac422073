"""Score a share of a run's checkpoints, with no database or lock that another node sees."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from histopick.client.client import PrivateClient
from histopick.errors import InputError, NotFoundError
from histopick.evaluation.drafting import SuiteOptions
from histopick.files import remove_abandoned
from histopick.reporting import Reporter
from histopick.schemas.selections import Axis, PickName
from histopick.text import counted
from histopick.views import Selection
from histopick.workflows.placement import Placement
from histopick.workflows.preparation import Source, divide, prepare
from histopick.workflows.sweep import NoEpochError, sweep

_PREFIX = "histopick-shard-"


def score_share(
    checkpoints: Source | Iterable[Source],
    options: SuiteOptions,
    axis: Axis | None,
    init: str | None,
    placement: Placement,
    reporter: Reporter,
) -> Selection:
    """In a home that lies in the temporary folder, and is deleted. The selection picks nothing."""
    if options.budget:
        raise InputError("A budget chooses as scores come in, so shards cannot share one.")
    number, count = placement.shard or (0, 1)
    remove_abandoned(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"))
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as home, PrivateClient(Path(home)) as client:
        client.api.reporter, problems, taken, seen = reporter, [], 0, 0
        with placement.applied(client.api):
            for name, sources in divide(client, checkpoints, "shard", options).items():
                try:
                    prepared = prepare(
                        client, sources, name, options, axis, in_place=True, init=init
                    )
                except NotFoundError as error:
                    raise NotFoundError(f"{error} A shard has no home, so give it paths.") from None
                scan, first = prepared.scan, (number - seen) % count
                seen += len(scan.files)
                scan.files, scan.is_a_share = scan.files[first::count], True
                taken += len(scan.files)
                prepared.draft.leave_out_held_out()  # only the picks get those
                if scan.files and prepared.draft.suite.dataset_names():
                    try:
                        problems += sweep(client, prepared, placement).problems
                    except NoEpochError:
                        reporter.note("Files without an epoch are left to the gathering.")
    note = (
        f"Shard {number}/{count} had {counted(taken, 'checkpoint')}, and its results are "
        f"in {placement.results}. Gather them with the same command, without --shard."
    )
    return Selection(
        picks=dict.fromkeys(get_args(PickName)),
        columns={},
        excluded=[],
        provisional=True,
        notes=[note],
        warnings=[],
        problems=problems,
        table={"epoch": []},
    )
