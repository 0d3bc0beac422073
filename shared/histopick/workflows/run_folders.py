"""Tell a folder of runs from one run's folder."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from histopick._utils.text import truncated_list
from histopick.client.api import Api
from histopick.client.axes import Position
from histopick.client.scan import default_run_name
from histopick.client.weights import prepare_weights, stored_position
from histopick.encoders import factories
from histopick.encoders.discovery import find_checkpoints
from histopick.encoders.files import CheckpointFile
from histopick.errors import InputError
from histopick.schemas.readings import READER_VERSION, ReadOptions


def group_into_runs(
    api: Api, sources: list[str], run: str | None, options: ReadOptions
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
        position = Position.of(file, stored_position(api, file, READER_VERSION))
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
                position = Position.of(file, stored_position(api, file, READER_VERSION))
                places[position.epoch, position.step].setdefault(folder, file)
    if len(places) > 1:
        places.pop((None, None), None)  # such as `best/` and `last/`
    for first, second in (
        pair for own in places.values() for pair in combinations(own.values(), 2)
    ):
        with suppress(InputError):
            if (
                len(
                    {prepare_weights(api, f, options, upload=False).digest for f in (first, second)}
                )
                > 1
            ):
                return True
    return False
