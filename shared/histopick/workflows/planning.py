"""Find and check what `evaluate` was given, before anything is packed or registered."""

import os
from contextlib import suppress
from dataclasses import dataclass

from histopick.client.aliases import resolver
from histopick.client.api import Api
from histopick.client.scan import CheckpointScan
from histopick.client.suites import SuiteDraft, draft_suite
from histopick.encoders.discovery import find_checkpoints, find_one_checkpoint
from histopick.encoders.files import is_features
from histopick.errors import InputError, NotFoundError
from histopick.evaluation import planning
from histopick.evaluation.drafting import SuiteOptions
from histopick.schemas.runs import RunInfo
from histopick.workflows.execution import ExecutionOptions

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class RunPlan:
    """The checkpoints of one run, and the suite that they are to be scored on."""

    name: str
    sources: list[str]
    existing: RunInfo | None
    draft: SuiteDraft
    scan: CheckpointScan
    changes: list[str]  # warnings of data that has changed since it was packed


def plan_run(
    api: Api, name: str, sources: list[str], options: SuiteOptions, execution: ExecutionOptions
) -> RunPlan:
    """Find a run's files and data, and refuse what could not give an answer."""
    found = api.own_run(name)
    existing = api.run_info(found.id) if found else None
    current = existing.suite if existing else None
    how = options.reading_options(current)
    is_watched = execution.watch and not execution.dry_run  # its files come later, one by one
    files = [] if is_watched else find_checkpoints(sources, resolver(api), how)
    init = execution.init or (_earlier_start(api, existing) if existing else None)
    start = None if init is None else find_one_checkpoint(init, resolver(api), how)
    if start:
        files = [start, *(file for file in files if not file.path.samefile(start.path))]
    has_features = any(is_features(file.path.name) for file in files)
    options = options.for_features(current, api.reporter) if has_features else options
    draft = draft_suite(api, current, options)
    if has_features:
        planning.require_no_pixels(planning.plan(draft.suite, draft.manifests(), "float32"))
    _require_a_benchmark(draft, lenient=(len(files) == 1 and not start) or existing is not None)
    for description in draft.descriptions():
        api.reporter.note_once(description)
    for warning in (changes := draft.changes()):
        api.reporter.note_once(warning)
    in_place = True if execution.shard else execution.in_place  # a shard's home is deleted
    if in_place is None and existing:
        in_place = any(checkpoint.in_place for checkpoint in api.checkpoints(existing.id))
    scan = CheckpointScan(
        api, files, draft.suite, existing, execution.axis, bool(in_place), start=start
    )
    scan.require_a_fitting_start()
    draft.suite.detected = scan.detected()  # before any job begins with a wrong guess
    return RunPlan(name, sources, existing, draft, scan, changes)


def _earlier_start(api: Api, run: RunInfo) -> str | None:
    """Find the file of an earlier --init, which may lie among the run's own."""
    with suppress(NotFoundError):
        first = api.checkpoint(run.id, 0)
        is_a_start = first.reading and first.reading.passed_on is not None
        if is_a_start and first.location and first.location.condition() == "unchanged":
            return first.location.path
    return None


def _require_a_benchmark(draft: SuiteDraft, *, lenient: bool) -> None:
    """Refuse a suite that could pick nothing.

    Be `lenient` with one model, which needs no choosing, and with an existing run, which may have
    reported scores.
    """
    suite = draft.suite
    if not suite.benchmarks and not (lenient and (suite.tiles or suite.held_out)):
        raise InputError(
            "Nothing could be picked: there is no benchmark (give --benchmark NAME=DATA)."
        )
    planned = (
        planning.plan(suite, draft.manifests(), "float32") if suite.mpp and not lenient else None
    )
    if planned and not any(each.votes and each.scoring.role != "rank" for each in planned):
        raise InputError(
            f"Nothing could be picked: there is no benchmark at {suite.mpp[0]:g} µm/px "
            "(add one, or leave out --mpp)."
        )
    if suite.tiles is None and not lenient:
        draft.api.reporter.note_once("The paper's picks need rank metrics too: give --tiles DATA.")
