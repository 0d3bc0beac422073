"""Find and check what `evaluate` was given, before anything is packed or registered."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from histopick._utils.text import truncated_list
from histopick.checkpoints.discovery import default_run_name, find_checkpoints, find_one_checkpoint
from histopick.checkpoints.files import CheckpointFile
from histopick.client.api import Api
from histopick.client.axes import Counters
from histopick.client.scan import CheckpointScan
from histopick.client.suites import SuiteDraft, draft_suite
from histopick.client.weights import prepare_weights, resolver, stored_position
from histopick.encoders import factories
from histopick.errors import InputError, NotFoundError
from histopick.evaluation import planning
from histopick.evaluation.drafting import SuiteOptions
from histopick.schemas.readings import READER_VERSION, ReadOptions, is_features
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
    api: Api,
    name: str,
    sources: list[str],
    options: SuiteOptions,
    execution: ExecutionOptions,
    sweep: Iterable[str] = (),
) -> RunPlan:
    """Find a run's files and data, and refuse what could not give an answer.

    A new run among the runs of a `sweep` begins with their options.
    """
    found = api.own_run(name)
    existing = api.run_info(found.id) if found else None
    sibling = found or next(filter(None, map(api.own_run, sweep)), None)
    like = existing or (api.run_info(sibling.id) if sibling else None)
    current = like.suite if like else None
    if current and not existing:
        current = current.model_copy(update={"detected": {}})
    how = options.reading_options(current)
    is_watched = execution.watch and not execution.dry_run  # its files come later, one by one
    files = [] if is_watched else find_checkpoints(sources, resolver(api), how)
    init = execution.init or (_earlier_start(api, like) if like else None)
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
    if in_place is None and like:
        in_place = any(checkpoint.in_place for checkpoint in api.checkpoints(like.id))
    scan = CheckpointScan(
        api, files, draft.suite, existing, execution.axis, bool(in_place), start=start
    )
    scan.require_a_fitting_start()
    if options.branch is None and (branch := scan.common_branch()):
        draft.suite.branch = branch
    if not (existing and existing.checkpoints):  # whose scores keep their precision
        draft.suite.is_bfloat16 = bool(scan.last_reading and scan.last_reading.is_bfloat16)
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


def group_into_runs(
    api: Api, sources: list[str], run: str | None, options: ReadOptions, init: str | None = None
) -> dict[str, list[str]]:
    """Return the sources of each run, by its name.

    They are all one run, unless their folders hold different weights for the same epoch.
    """
    factories.allow(options.model)
    if not sources:
        raise InputError("Give at least one checkpoint.")
    name = default_run_name(sources[0]) if run is None else run
    folders = [Path(source).expanduser().absolute() for source in sources]
    if not all(folder.is_dir() for folder in folders):
        return {name: sources}
    files: dict[Path, list[Path]] = {}
    for folder in folders:
        with suppress(InputError):  # it is still empty, or `plan_run` will tell of it
            files[folder] = [file.path for file in find_checkpoints([folder])]
    options = options.with_base(find_one_checkpoint(init, resolver(api)).path if init else None)
    files = _by_subfolder(*files.popitem()) if len(files) == 1 else files
    if len(found := _run_folders(api, files, options)) < 2:
        if len(files) > 1 and not all(_is_one_checkpoint(api, *each) for each in files.items()):
            api.reporter.note(
                f"The checkpoints in {truncated_list(folder.name for folder in files)} are taken "
                "as one run, since no two folders have different weights for the same epoch. If "
                "they are several runs, evaluate each folder, and then `select` among them."
            )
        return {name: sources}
    top = Path(os.path.commonpath(found))
    runs = {}
    for folder in found:
        own = "-".join(folder.relative_to(top).parts)[-100:] or folder.name
        suffix = default_run_name(str(folder)).rpartition("-")[2]
        runs[f"{own}-{suffix}" if run is None else f"{run}-{own}"] = [str(folder)]
    api.reporter.note(
        "These folders have other weights for the same epochs, so each is a run: "
        f"{truncated_list(runs, 20)}."
    )
    return runs


def _is_one_checkpoint(api: Api, folder: Path, files: list[Path]) -> bool:
    """Tell a folder like `checkpoint-500/`, named for its step, from a run's, like `lr-1e-3/`."""
    if len(files) > 1:
        return False
    file = CheckpointFile(files[0], f"{folder.name}/{files[0].name}")
    numbers = {int(number) for number in re.findall(r"[0-9]{1,15}", folder.name)}
    with suppress(InputError):  # reading its weights will tell of it
        position = Counters.of(file, stored_position(api, file, READER_VERSION))
        known = {position.epoch, position.step} - {None}
        return bool(known & numbers if known else numbers)
    return True


def _run_folders(api: Api, files: dict[Path, list[Path]], options: ReadOptions) -> list[Path]:
    """Return the folders that are runs, or none if all are of one run."""
    parts = {f: _run_folders(api, _by_subfolder(f, own), options) for f, own in files.items()}
    if not (any(parts.values()) or _are_rivals(api, files, options)):
        return []
    return [run for folder, own in parts.items() for run in own or [folder]]


def _by_subfolder(folder: Path, files: list[Path]) -> dict[Path, list[Path]]:
    """Group a folder's files by subfolder, unless it has checkpoints of its own."""
    below = defaultdict(list)
    for file in files:
        below[folder / file.relative_to(folder).parts[0]].append(file)
    return {} if any(file.parent == folder for file in files) else below


def _are_rivals(api: Api, files: dict[Path, list[Path]], options: ReadOptions) -> bool:
    if len(files) < 2:
        return False
    places: dict[tuple[int | None, int | None], dict[Path, CheckpointFile]] = defaultdict(dict)
    for folder, paths in files.items():
        for file in (CheckpointFile(path, path.name) for path in paths):
            with suppress(InputError):  # reading its weights will tell of it
                position = Counters.of(file, stored_position(api, file, READER_VERSION))
                places[position.epoch, position.step].setdefault(folder, file)
    if len(places) > 1:
        places.pop((None, None), None)  # such as `best/` and `last/`
    for first, second in (
        pair for own in places.values() for pair in combinations(own.values(), 2)
    ):
        with suppress(InputError):
            a, b = (prepare_weights(api, file, options, upload=False) for file in (first, second))
            if a.digest != b.digest and not a.reading.overlaps_in_part(b.reading):
                return True
    return False
