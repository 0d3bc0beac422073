"""Score one encoder in the caller's process, with the code that a worker runs."""

import hashlib
import os
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from histopick._utils.arrays import Array
from histopick._utils.environment import Environment
from histopick._utils.files import Memo
from histopick._utils.reporting import Reporter
from histopick.checkpoints.discovery import find_one_checkpoint
from histopick.checkpoints.opening import open_branch
from histopick.datasets.columns import require_stated
from histopick.datasets.packed import PackedDataset
from histopick.datasets.packing import Packer
from histopick.encoders.base import Encoder
from histopick.encoders.embedding import Embedder, best_device
from histopick.encoders.features import Features, Source
from histopick.encoders.wrapped import (
    WrappedEncoder,
    guessed_pixels,
    in_eval_mode,
    without_wrappers,
)
from histopick.errors import InputError, from_os_error
from histopick.evaluation.drafting import Data, Folders, SuiteOptions, absolute
from histopick.evaluation.methods import Config
from histopick.evaluation.planning import resolve_suite
from histopick.evaluation.review import review
from histopick.evaluation.task import Model, Task
from histopick.schemas.readings import is_features
from histopick.schemas.settings import (
    EncoderSettings,
    Precision,
)
from histopick.schemas.suites import Suite
from histopick.slides.labelled import read_slide_set

Probe = Callable[[Array, Array], float | Mapping[str, float]]

ASSUMED_PIXELS = (
    "The pixel mean and SD are assumed to be {}. If the module was trained with others, "
    "give them as `mean` and `std` under `encoder` in the config."
)


def measure(
    model: nn.Module | str | os.PathLike[str],
    tiles: Data | None = None,
    benchmarks: Mapping[str, Data | Probe | tuple[Data, Probe]] | None = None,
    *,
    suite: Data | None = None,
    only: str | Iterable[str] | None = None,
    data: Data | None = None,
    profile: str = "paper",
    branch: str = "student",
    architecture: str | None = None,
    key: str | None = None,
    rank_metrics: Iterable[str] | None = None,
    config: Config | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    group_regex: str | None = None,
    no_groups: bool = False,
    skip_corrupt: bool = False,
) -> dict[str, float]:
    """Score one encoder, with no home or server. The numbers are those of `evaluate`.

        >>> model = histopick.encoders.create("vit_tiny")
        >>> scores = histopick.measure(model, "tiles", {"crc": "tiles"}, rank_metrics=["rankme"])
        >>> list(scores)[:2]
        ['rankme', 'crc_f1']

    The module, its mode and the random state are left as they were, so a training loop can call
    it. Tiles are decoded anew for each call, into the temporary folder.

    Args:
        model: A module from normalised (N, 3, 224, 224) images to (N, D) features, which runs on
            its own device; or anything that `encoders.load` takes. Only `RUN@PICK` needs a home.
        tiles: A folder or manifest of tiles for the rank metrics.
        benchmarks: Labelled data by `NAME` or `NAME:METHOD`. A value may also be
            `(data, function)`, or a function alone, which gets `tiles`. It is called with the
            features and each tile's class number, and gives a score, or a mapping of scores.
        suite: `paper`, `eva` or a TOML file of benchmarks, which `benchmarks` add to.
        only: Those of the suite's benchmarks to take.
        data: The folder of the suite's public datasets. By default it is `HISTOPICK_DATA`.
        profile: `paper`, or `quick` for smaller samples.
        branch: `student` or `teacher`, of a checkpoint that has both.
        architecture: For a file, what `evaluate` takes as `model`.
        key: Where the encoder lies in a file.
        rank_metrics: By default RankMe, LiDAR and α-ReQ.
        config: Settings, as a mapping or a TOML file.
        columns: The columns of a dataset's table by role, such as `{"label": "subtype"}`.
        group_regex: Finds the patient or slide in a tile's name, so that splits keep them whole.
        no_groups: Take the tiles as independent, whatever slides their names seem to give.
        skip_corrupt: Go on without unreadable images.

    Returns:
        Each score under its name in a run's table. Warnings go to the `histopick` logger.
    """
    benchmarks, probes = _without_probes(benchmarks, tiles)
    options = SuiteOptions.among(locals() | {"model": architecture}).with_its_suite()
    folders = Folders(Reporter())
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise InputError(f"The model must be an nn.Module or a path, not {type(model).__name__}.")
    if not (tiles or options.benchmarks):
        raise InputError("There is nothing to measure. Give tiles, benchmarks or both.")

    def name_of(data: Data, method: str | None, labelled: bool) -> str:
        if not (path := absolute(data)).exists():
            raise InputError(f"{data} does not exist. Only `evaluate` takes a dataset's name.")
        if labelled and read_slide_set(path, method, options.columns):
            raise InputError(f"{data} holds slides, which workers tile. Use `evaluate`.")
        return folders.add(path, method, labelled, options.columns or {})

    how = options.reading_options(None)
    file = None if isinstance(model, nn.Module) else find_one_checkpoint(model, options=how)
    if file and is_features(file.path.name):
        options = options.for_features(None, folders.reporter)
    planned = options.merge_into(None, name_of)
    require_stated(options.columns or {}, (own.columns for own in folders.listings.values()))
    with ExitStack() as stack:
        stack.enter_context(_isolated(planned.settings().seed))
        pool = planned.settings().pool or Environment().default_pool or "gpu"
        if isinstance(model, nn.Module):
            stack.enter_context(in_eval_mode(model))
            source: Model = _Live(bare := without_wrappers(model))
            if not (isinstance(bare, Encoder) or planned.settings().encoder.mean):
                whose = "timm's for its name" if guessed_pixels(bare).mean else "ImageNet's"
                folders.reporter.note(ASSUMED_PIXELS.format(whose))
            device = WrappedEncoder(model).like.device
        elif file:
            overrides = planned.settings().encoder
            source = open_branch(file, planned.branch, how, folders.reporter, overrides)
            device = best_device(pool)
        # The device is where the module lies, whatever pool a config names.
        planned.config["pool"] = pool if device.type == "cuda" else "cpu"
        scratch = _Scratch(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="histopick-")))
        )
        packer = Packer(scratch, Memo(scratch.folder / "memo"), folders.reporter, skip_corrupt)
        datasets = {
            name: PackedDataset(
                sample.listing.source.name, packer.pack(sample), scratch.folder.joinpath
            )
            for name, sample in folders.samples(planned, options).items()
        }
        return _scores(
            source,
            device,
            planned,
            datasets,
            probes,
            scratch.folder / "cache",
            folders.reporter,
        )


def _scores(
    model: Model,
    device: torch.device,
    suite: Suite,
    datasets: Mapping[str, PackedDataset],
    probes: Mapping[str, Probe],
    cache: Path,
    reporter: Reporter,
) -> dict[str, float]:
    manifests = {name: dataset.manifest for name, dataset in datasets.items()}
    if isinstance(model, Features):
        model.require_apart(
            (d.index.paths, Source.of(d.name, d.manifest)) for d in datasets.values()
        )
    scores: dict[str, float] = {}
    resolved = resolve_suite(suite, manifests, "cpu")
    warnings = review(resolved.suite, manifests, lambda name: datasets[name].index)
    for each in resolved.evaluations:
        task = Task(
            "",
            model,
            datasets[each.dataset],
            each.protocol,
            cache,
            lambda work: None,
            device=device,
        )
        if each.name in probes:
            new = _probed(each.name, probes[each.name], task)
            warnings = [w for w in warnings if not w.startswith(f"{each.name}: ")]  # about splits
        else:
            outcome = task.evaluate(each.protocol)
            task.discard_scratch()
            warnings += outcome.warnings
            names = each.metric_names
            new = {name: outcome.scores.get(score, np.nan) for score, name in names.items()}
        if twice := scores.keys() & new.keys():
            raise InputError(f"Two benchmarks would both give {min(twice)}. Rename one.")
        scores |= new
    for warning in dict.fromkeys(warnings):
        reporter.note_once(warning)
    return scores


def _without_probes(benchmarks: Any, tiles: Data | None) -> tuple[Any, dict[str, Probe]]:
    """Plan a function's data as the linear benchmark's, so that it has the same sample."""
    if not isinstance(benchmarks, Mapping):
        return benchmarks, {}
    planned, probes = {}, {}
    for name, given in benchmarks.items():
        match (tiles, given) if callable(given) else given:
            case (None, probe) if callable(probe):
                raise InputError(f"Benchmark {name} has no data. Give (data, function), or tiles.")
            case (_, probe) if callable(probe) and ":" in str(name):
                raise InputError(f"Benchmark {name} is a function, so it takes no method.")
            case (data, probe) if callable(probe):
                planned[name], probes[name] = data, probe
            case _:
                planned[name] = given
    return planned, probes


def _probed(name: str, probe: Probe, task: Task) -> dict[str, float]:
    if task.dataset.manifest.kind != "classes":
        raise InputError(f"The function of {name} needs tiles in classes.")
    size = task.protocol.settings.get("tiles")
    labels = np.unique(task.index(size).labels or [], return_inverse=True)[1]
    result = probe(task.class_tokens(size), labels)
    named = (
        {f"{name}_{k}": v for k, v in result.items()}
        if isinstance(result, Mapping)
        else {name: result}
    )
    try:
        return {key: float(value) for key, value in named.items()}
    except (TypeError, ValueError):
        raise InputError(
            f"The function of {name} must give a number, or a mapping of numbers."
        ) from None


@dataclass(frozen=True)
class _Live:
    module: nn.Module
    name: str = "model"

    def embedder(
        self, overrides: EncoderSettings, precision: Precision, device: torch.device
    ) -> Embedder:
        given = overrides.model_dump(exclude_none=True)
        if fixed := given.keys() - {"mean", "std"}:
            raise InputError(f"A live module has its own {min(fixed)}. Leave it out of [encoder].")
        if getattr(getattr(self.module, "config", None), "mask_ratio", 0):
            raise InputError("This module masks its images. Set its config.mask_ratio to 0 first.")
        pixels = guessed_pixels(self.module).model_dump(exclude_none=True) | given
        return Embedder(WrappedEncoder(self.module, **pixels), precision, is_live=True)

    def head(self) -> None:
        return None


@dataclass(frozen=True)
class _Scratch:
    """Stands in for a server's blobs."""

    folder: Path

    def has(self, digest: str) -> bool:
        return (self.folder / digest).exists()

    def put(self, content: bytes) -> str:
        try:
            (self.folder / (digest := hashlib.sha256(content).hexdigest())).write_bytes(content)
        except OSError as error:
            raise from_os_error(error, f"{self.folder} (TMPDIR)") from None
        return digest


@contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Keep the caller's random state and torch modes from reaching in, and ours from leaking."""
    states, tf32 = (random.getstate(), np.random.get_state()), torch.backends.cudnn.allow_tf32
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
            stack.enter_context(torch.autocast(device, enabled=False))
        try:
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(seed)
            torch.backends.cudnn.allow_tf32 = False
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.backends.cudnn.allow_tf32 = tf32
