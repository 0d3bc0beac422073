"""Find the checkpoint files that a user means."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import get_args

from histopick._utils.filenames import number_in
from histopick._utils.files import as_path, digest_of, walk
from histopick._utils.reporting import Reporter
from histopick._utils.text import truncated_list
from histopick.checkpoints.files import (
    DCP_METADATA,
    DCP_SUFFIX,
    HUB_PREFIX,
    HUB_WEIGHTS,
    SHARD,
    CheckpointFile,
    check_size,
    download,
    epoch_of_folder,
    is_a_checkpoint,
    is_weights,
)
from histopick.encoders.architecture import PRESETS
from histopick.errors import InputError, from_os_error
from histopick.schemas.readings import NO_OPTIONS, ReadOptions, is_features
from histopick.schemas.selections import AliasName

RANDOM_PREFIX, AVERAGE_PREFIX = "random:", "avg:"
PREFIXES = (HUB_PREFIX, RANDOM_PREFIX, AVERAGE_PREFIX)
_ALIASES = (*get_args(AliasName), "final")
STORED = re.compile(rf"(.+)@({'|'.join(_ALIASES)}|[0-9]{{1,15}})", re.S)
_STRETCH = re.compile(r"(.+)@([0-9]{1,15}\.\.[0-9]{1,15})", re.S)

_DINOV2_SHARD = re.compile(r"model_.*\.rank_\d+\.pth", re.I)

PathLike = str | os.PathLike[str]


Resolver = Callable[[str, str], CheckpointFile]  # given the halves of `RUN@PICK` or `RUN@1..5`


def _in_default_registry(run: str, which: str) -> CheckpointFile:
    """Resolve `RUN@which` through the client, which lies above this package and offers it."""
    resolve: Resolver = entry_points(group="histopick.launchers")["stored"].load()
    return resolve(run, which)


def find_checkpoints(
    sources: Iterable[PathLike],
    resolve: Resolver = _in_default_registry,
    options: ReadOptions = NO_OPTIONS,
) -> list[CheckpointFile]:
    """Find what files, folders and `hf:`, `random:`, `avg:` and `RUN@` names mean, in natural
    order.

    `options` say how to read the files of an average.
    """
    found = {
        f.path.absolute(): f
        for source in sources
        for f in _find(as_path(source, "A checkpoint"), resolve, options)
    }
    files = list(found.values())
    if len({file.label for file in files}) < len(files):
        common = os.path.commonpath(list(found))
        files = [
            replace(f, label=f.label if f.is_in_a_cache else p.relative_to(common).as_posix())
            for p, f in found.items()
        ]
    # Numbered files come first, so they name an epoch that `checkpoint.pth` repeats.
    return sorted(files, key=lambda file: (file.epoch_in_name() is None, _natural(file.label)))


def find_one_checkpoint(
    source: PathLike, resolve: Resolver = _in_default_registry, options: ReadOptions = NO_OPTIONS
) -> CheckpointFile:
    files = find_checkpoints([source], resolve, options)
    if len(files) > 1:
        labels = truncated_list(file.label for file in files)
        raise InputError(f"{source} holds {len(files)} checkpoints ({labels}). Name one.")
    with suppress(FileNotFoundError):  # reading it will say what is missing
        check_size(files[0].path)
    return files[0]


def _find(source: str, resolve: Resolver, options: ReadOptions) -> list[CheckpointFile]:
    if source.startswith(AVERAGE_PREFIX):
        return [_average(source.removeprefix(AVERAGE_PREFIX), resolve, options)]
    if source.startswith(HUB_PREFIX):
        return [CheckpointFile(download(source.removeprefix(HUB_PREFIX)), source, True)]
    if source.startswith(RANDOM_PREFIX):
        from histopick.checkpoints.derived import random_weights  # brings torch

        like = source.removeprefix(RANDOM_PREFIX)
        model = like if like in PRESETS else find_one_checkpoint(like, resolve).path
        return [CheckpointFile(random_weights(model), RANDOM_PREFIX + Path(like).name, True)]
    path = Path(source).expanduser()
    if (stored := STORED.fullmatch(source)) and not path.exists():
        return [resolve(*stored.groups())]
    if "@" in path.name and not path.exists():
        raise InputError(
            f"{source} is no file. After a run's @ comes {', '.join(_ALIASES)} or an epoch."
        )
    try:
        return [_named(path)] if path.is_file() else _below(path)
    except OSError as error:
        raise from_os_error(error) from None


def _average(members: str, resolve: Resolver, options: ReadOptions) -> CheckpointFile:
    if stretch := _STRETCH.fullmatch(members):
        return resolve(*stretch.groups())
    if len(names := [name.strip() for name in members.split(",")]) < 2 or not all(names):
        raise InputError(f"{AVERAGE_PREFIX}{members} must be avg:RUN@FIRST..LAST or avg:FILE,FILE.")

    from histopick.checkpoints.derived import averaged_file  # these bring torch
    from histopick.encoders.factories import allow

    allow(options.model)
    files = [find_one_checkpoint(name, resolve, options) for name in names]
    label = AVERAGE_PREFIX + truncated_list((file.label for file in files), 3, ",")
    return CheckpointFile(averaged_file(files, options, Reporter()), label, is_in_a_cache=True)


def _named(path: Path) -> CheckpointFile:
    if path.suffix == DCP_SUFFIX or path.name == DCP_METADATA:
        return CheckpointFile(path.with_name(DCP_METADATA), path.absolute().parent.name)
    if SHARD.fullmatch(path.name):
        raise InputError(
            f"{path} is one shard. Give its folder, with the index.json of the shards."
        )
    if _DINOV2_SHARD.fullmatch(path.name):
        raise InputError(
            f"{path} is one shard of a DINOv2 model. "
            "Use eval/training_<iteration>/teacher_checkpoint.pth instead."
        )
    # `epoch5/model.pth` is told from its neighbours by its folder.
    by_folder = number_in(path.stem) is None and epoch_of_folder(path) is not None
    return CheckpointFile(
        path, f"{path.absolute().parent.name}/{path.name}" if by_folder else path.name
    )


def _below(folder: Path) -> list[CheckpointFile]:
    every = [*walk(folder)]
    whole = [n for n in every if not _DINOV2_SHARD.fullmatch(Path(n).name)]
    whole = [name for name in whole if is_a_checkpoint(folder / name)]
    files = [CheckpointFile(folder / n, n) for n in whole if not _is_hub_twin(folder / n)]
    for inner in {Path(label).parent for label in every if label.endswith(DCP_SUFFIX)}:
        if not inner.name.startswith("optim"):
            label = inner.as_posix() if inner.name else folder.absolute().name
            files.append(CheckpointFile(folder / inner / DCP_METADATA, label))
    # Beside weights, a `.npz` is likelier something that was computed from them.
    if files := files or [CheckpointFile(folder / n, n) for n in every if is_features(n)]:
        return files
    for label in every:
        if SHARD.fullmatch(Path(label).name) or is_weights(label):
            _named(folder / label)  # which says that it is a shard
    raise InputError(
        f"{folder} holds no checkpoint. Give a folder of .pth, .pt, .ckpt, .safetensors or .npz "
        "files, or of distributed checkpoints."
    )


def _is_hub_twin(path: Path) -> bool:
    """Tell whether the file repeats another, as a clone from the hub has several formats."""
    better = HUB_WEIGHTS[: HUB_WEIGHTS.index(path.name)] if path.name in HUB_WEIGHTS else ()
    return any(path.with_name(name).exists() for name in better)


def _natural(label: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", label)]


def default_run_name(source: str) -> str:
    if source.startswith(PREFIXES) or STORED.fullmatch(source):
        return re.sub(r"[/\\:@]", "-", source.removeprefix(HUB_PREFIX))[-150:].strip()
    # Many runs keep their files in a folder named `checkpoints`.
    path = Path(source).expanduser().resolve()
    return f"{path.name[:100].strip()}-{digest_of(os.fsdecode(path))[:6]}"
