"""The student and the teacher, and the loss between them."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick.encoders.architecture import Architecture, checked
from histopick.encoders.heads import Head, read_head
from histopick.encoders.vit import Encoder
from histopick.encoders.weights import EncoderWeights
from histopick.schemas.training import TrainSettings


class DinoModel(nn.Module):
    def __init__(self, settings: TrainSettings) -> None:
        super().__init__()
        architecture = (
            checked(Architecture, settings.init.architecture)
            if settings.init
            else Architecture.preset(settings, settings.crops.global_size)
        )
        self.encoder = Encoder(architecture)
        widths = [architecture.width, settings.hidden, settings.hidden, settings.bottleneck]
        first, second, third = (nn.Linear(a, b) for a, b in pairwise(widths))
        for layer in (first, second, third):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.head = Head(first, nn.GELU(), second, nn.GELU(), third)
        # Weight normalisation: each prototype has a direction, and a length that is learnt too.
        self.directions = nn.Linear(settings.bottleneck, settings.prototypes, bias=False).weight
        self.lengths = nn.Parameter(torch.ones(settings.prototypes, 1))

    def forward(self, crops: Sequence[Tensor]) -> Tensor:
        """Map groups of (views, N, H, W, 3) uint8 crops to (all views, N, prototypes) logits."""
        tokens = [self.encoder(self.encoder.normalise(group.flatten(0, 1))) for group in crops]
        features = F.normalize(self.head(torch.cat(tokens)), dim=-1)
        logits: Tensor = features @ (self.lengths * F.normalize(self.directions, dim=-1)).T
        return logits.reshape(-1, crops[0].shape[1], logits.shape[-1])

    def branch(self, name: str) -> EncoderWeights:
        encoder, head = (
            {key: tensor.cpu() for key, tensor in part.state_dict().items()}
            for part in (self.encoder, self.head)
        )
        return EncoderWeights(name, self.encoder.architecture, encoder, read_head(head))


def dino_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean cross-entropy from each of the teacher's views to each other view of the
    student's.

    Both are (views, N, prototypes) logits, centred and sharpened, with the global views first.
    """
    targets, logs = teacher.softmax(dim=-1), student.log_softmax(dim=-1)
    other_views = logs.sum(dim=0) - logs[: len(targets)]
    return -(targets * other_views).sum(dim=-1).mean() / (len(logs) - 1)
