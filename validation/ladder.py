"""Whether the nuclei decoders climb a ladder whose order is known.

Each step replaces more of `facebook/dinov2-small`'s patch tokens with their tile's mean token. A
token that is lost on one step stays lost on the next, so no step holds more than the one above.
On the last, a decoder has little but the pixels. `paper` as an argument runs that decoder, much
shortened and with one seed, in place of the light one.
"""

import sys
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.checkpoints.discovery import find_one_checkpoint
from histopick.encoders.base import Encoder
from histopick.encoders.embedding import CPU, Embedder
from histopick.encoders.weights import EncoderWeights
from histopick.methods.nuclei.benchmark import evaluate
from histopick.schemas.settings import NucleiSettings
from tools.fixtures.tasks import task_for
from tools.folders import real_data, scratch_home
from tools.targets import report
from validation.trials import in_parallel

CROP = 448  # of each image, so that all its tokens fit in memory
SHORTENED = {"width": 8, "epochs": 40, "batch": 4, "overlap": 0, "learning_rate": 5e-3}
IS_PAPER = "paper" in sys.argv
SETTINGS = NucleiSettings(decoder="paper" if IS_PAPER else "light", crop=CROP, paper=SHORTENED)
LOST, SEEDS = (0, 0.2, 0.4, 0.6, 0.8, 1), range(1 if IS_PAPER else 3)


class Damaged(Encoder):
    """Remembers each tile's tokens, so that every step and seed shares one forward pass."""

    def __init__(self, weights: EncoderWeights) -> None:
        super().__init__()
        self.whole, self.lost, self.seen = weights.encoder(), 0.0, dict[int, Tensor]()
        self.mean, self.std = self.whole.mean, self.whole.std

    @property
    def stride(self) -> int:
        return self.whole.stride

    def token_maps(self, images: Tensor, *, normed: bool) -> list[Tensor]:
        return [*torch.cat([self._of(image[None], normed) for image in images], dim=1)]

    def _of(self, image: Tensor, normed: bool) -> Tensor:
        if (key := zlib.crc32(image.contiguous().numpy())) not in self.seen:
            self.seen[key] = torch.stack(self.whole.token_maps(image, normed=normed))
        tokens = self.seen[key]  # (depths, 1, rows, columns, width)
        is_lost = np.random.default_rng(key).random((*tokens.shape[2:4], 1)) < self.lost
        return torch.where(torch.from_numpy(is_lost), tokens.mean((2, 3), keepdim=True), tokens)


@dataclass
class Step:
    encoder: Damaged
    name: str = "model"

    def embedder(self, *_: object) -> Embedder:
        return Embedder(self.encoder, device=CPU)


def score(case: tuple[str, float, int]) -> float:
    kind, lost, seed = case
    encoders[kind].lost = lost
    protocol = task.protocol.model_copy(update={"seed": seed})
    own = replace(task, weights=str(case), model=Step(encoders[kind]), protocol=protocol)
    aji = evaluate(own, SETTINGS).scores["aji"]
    own.discard_scratch()
    print(f"    {kind} weights, {lost:.0%} of the tokens lost, seed {seed}: {aji:.3f}", flush=True)
    return aji


torch.set_num_threads(1)
with scratch_home() as scratch:
    real = read_checkpoint(find_one_checkpoint("hf:facebook/dinov2-small").path).branch("student")
    encoders = {
        "real": Damaged(real),
        "random": Damaged(EncoderWeights.initialised(real.architecture)),
    }
    task = task_for(Path(scratch, "task"), real_data() / "MoNuSeg")
    steps = [*(("real", lost) for lost in LOST), ("random", 0)]
    found = in_parallel(score, [(*step, seed) for step in steps for seed in SEEDS])

*ladder, untrained = np.reshape(found, (len(steps), len(SEEDS)))
each = [-spearmanr(LOST, scores).statistic for scores in np.transpose(ladder)]
report("Its lowest rank correlation with the ladder", [min(each)], "", at_least=0.9)
report("Its least lead over random weights", [min(ladder[0] - untrained)], "", at_least=0.05)
report("The most that is left with no token", [max(ladder[-1] / ladder[0])], at_most=0.25)
