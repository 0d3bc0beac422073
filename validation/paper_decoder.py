"""The paper's decoder on real MoNuSeg images, before and after a much shortened training."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.checkpoints.discovery import find_one_checkpoint
from histopick.methods.nuclei import instances, planning
from histopick.methods.nuclei.paper import PaperSegmenter
from histopick.methods.nuclei.samples import Samples
from histopick.schemas.settings import NucleiSettings
from histopick.scores import aji
from perf.timing import seconds
from tools.fixtures.tasks import task_for
from tools.folders import scratch_home
from tools.targets import report

SHORTENED = NucleiSettings(
    paper={"width": 8, "epochs": 10, "batch": 4, "overlap": 0, "learning_rate": 5e-3}
)

with scratch_home() as scratch:
    branch = read_checkpoint(find_one_checkpoint("hf:facebook/dinov2-small").path).branch("student")
    task = replace(task_for(scratch / "task", Path(sys.argv[1], "MoNuSeg")), model=branch)
    samples = Samples(task.dataset, SHORTENED, task.embedder.encoder.stride)
    [parts] = planning.splits(task.dataset.index, SHORTENED, task.seed)
    segmenter = PaperSegmenter(task, samples, SHORTENED.paper, task.seed)

    def score() -> float:
        pairs = (samples[item] for item in parts.test)
        return np.mean(
            [aji(true, segmenter.segment(image, instances.AT_40X)) for image, true in pairs]
        )

    untrained = score()
    taken = seconds(lambda: segmenter.fit(parts))
    trained = score()
    print(f"    ({untrained:.3f}, and {trained:.3f} after {taken:.0f} s)")
    report("Test AJI that training gains", [trained - untrained], "", at_least=0.1)
