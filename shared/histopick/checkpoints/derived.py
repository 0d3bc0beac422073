"""Averages and random weights, which histopick makes itself and keeps in the home's cache."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from histopick._utils.environment import Environment
from histopick._utils.files import cache_of, digest_of, scratch_folder, state_of
from histopick._utils.reporting import Reporter
from histopick.checkpoints.canonical import AVERAGE_OF
from histopick.checkpoints.checkpoint import Checkpoint, read_checkpoint
from histopick.checkpoints.evidence import corrected, examined
from histopick.checkpoints.files import CheckpointFile, parts_of
from histopick.encoders.architecture import Architecture, ModelSpec
from histopick.encoders.base import Tensors
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.errors import InputError
from histopick.schemas.readings import RANDOM_VERSION, READER_VERSION, ReadOptions
from histopick.schemas.training import ModelSettings

AVERAGING_VERSION = 2  # raise it when the same files would give another average, or none
LEAST_LIKENESS = 0.3  # a cosine. Weights from other initialisations have about 0


def cached_checkpoint(key: object, make: Callable[[], Checkpoint]) -> Path:
    """Return a file in the home's cache, which is made if it is not there."""
    home = Environment().home
    if not (path := cache_of(home) / "blobs" / digest_of(key)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch_folder(home)) as staging:
            make().save(new := Path(staging, "weights"))
            new.replace(path)
    return path


def averaged_file(
    files: Sequence[CheckpointFile], options: ReadOptions, reporter: Reporter
) -> Path:
    """Average each branch that all the files have, into a file in the home's cache."""
    read = {
        file: read_checkpoint(file.path, file.label, options, is_private=file.is_in_a_cache)
        for file in files
    }
    if len({file.path.resolve() for file in files}) < 2:
        raise InputError("An average needs two checkpoints or more.")
    reading = examined(read[files[-1]]).reading  # as in a run, the last one tells the heads
    read = {file: corrected(checkpoint, reading) for file, checkpoint in read.items()}
    first = read[files[0]]
    for warning in [] if files[0].is_in_a_cache else reading.warnings():
        reporter.note_once(warning)
    names = [name for name in first.branches if all(name in c.branches for c in read.values())]
    if not names:
        held = ", ".join(f"{file.label} has {' and '.join(c.branches)}" for file, c in read.items())
        raise InputError(f"These have no branch in common to average: {held}.")
    branches = {}
    for name in names:
        own = [(file.label, read[file].branches[name]) for file in files]
        outline = _outline(own)
        branches[name] = Branch(outline, partial(_mean, outline, own, reporter))
    # A cache's file is named for its content, and its times change with use.
    states = [str(f.path) if f.is_in_a_cache else state_of(parts_of(f.path)) for f in files]
    key = ["average", AVERAGING_VERSION, READER_VERSION, states, dict(options)]
    return cached_checkpoint(key, lambda: Checkpoint(branches, origin={AVERAGE_OF: len(files)}))


def _outline(branches: list[tuple[str, Branch]]) -> EncoderWeights:
    (first, model), *others = ((label, branch.outline) for label, branch in branches)
    if not isinstance(model, EncoderWeights):
        raise InputError(f"{first} holds features, and no weights to average.")
    for label, other in others:
        if other.architecture != model.architecture:
            ours, theirs = model.architecture.stored(), other.architecture.stored()
            field = next(k for k in {**ours, **theirs} if ours.get(k) != theirs.get(k))
            raise InputError(
                f"{first} and {label} are unlike models, so they cannot be averaged: their {field} "
                f"is {ours.get(field)} and {theirs.get(field)}."
            )
    heads = {
        tuple((k, t.shape) for k, t in sorted(b.outline.head_tensors.items())) for _, b in branches
    }
    return replace(
        model,
        tensors=_widened(model.tensors),
        head_tensors=_widened(model.head_tensors) if len(heads) == 1 else {},
    )


def _widened(outlines: Tensors) -> Tensors:
    """Widen half precision, which would round away the small differences that are averaged."""
    return {key: t.float() if t.is_floating_point() else t for key, t in outlines.items()}


def _mean(
    outline: EncoderWeights, branches: list[tuple[str, Branch]], reporter: Reporter
) -> EncoderWeights:
    tensors: Tensors = {}
    head: Tensors = {}
    largest = max(outline.tensors, key=lambda key: outline.tensors[key].numel())
    for count, (label, branch) in enumerate(branches, start=1):
        weights = branch.load()
        if tensors and _likeness(tensors[largest], weights.tensors[largest]) < LEAST_LIKENESS:
            reporter.note_once(
                f"{label} is hardly like the other checkpoints in the average. If it comes from "
                "another initialisation, the average will be useless."
            )
        if not all(
            tensors[k].equal(weights.tensors[k].float()) for k in tensors if "running_" in k
        ):
            raise InputError(
                "These checkpoints cannot be averaged, since their BatchNorm statistics differ. "
                "An average needs its own, measured on the training data, as by "
                "torch.optim.swa_utils.update_bn. Do that in your trainer, and evaluate the result."
            )
        _add(tensors, outline.tensors, weights.tensors, count)
        _add(head, outline.head_tensors, weights.head_tensors, count)
        del weights  # before the next is read
    return replace(outline, tensors=tensors, head_tensors=head)


def _add(means: Tensors, outlines: Tensors, new: Tensors, count: int) -> None:
    for key, outline in outlines.items():
        if key not in means or not outline.is_floating_point():  # a counter or a table of places
            means[key] = new[key].to(outline.dtype, copy=True)
        else:
            means[key].lerp_(new[key].float(), 1 / count)


def _likeness(first: Tensor, second: Tensor) -> float:
    first, second = (tensor.flatten()[:100_000].float() for tensor in (first, second))
    return float(F.cosine_similarity(first, second, dim=0))


def random_weights(like: str | Path) -> Path:
    """Write a file with new, random weights, for a preset's or a checkpoint's architecture."""
    if isinstance(like, str):
        architecture: object = Architecture.preset(ModelSettings.checked({"model": like}))
    else:
        architecture = (
            corrected(examined(read_checkpoint(like))).chosen("student").outline.architecture
        )
    if not isinstance(architecture, Architecture | ModelSpec):
        raise InputError(f"{like} holds features, so it has no architecture to initialise.")
    return cached_checkpoint(
        ["random", RANDOM_VERSION, architecture.stored()],
        lambda: Checkpoint.of(EncoderWeights.initialised(architecture)),
    )


def untrained(like: EncoderWeights) -> Branch:
    """Return the same architecture with random weights, which are made when they are needed."""
    outline = replace(like, name="model", head_tensors={})
    return Branch(outline, partial(EncoderWeights.initialised, like.architecture))
