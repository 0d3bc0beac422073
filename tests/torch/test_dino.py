import hashlib
import math
import shutil
import tomllib
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from histopick import HistopickError, InputError, encoders
from histopick._utils.files import Memo
from histopick._utils.reporting import Reporter
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.datasets.augment import solarised
from histopick.datasets.layouts import read_dataset
from histopick.datasets.packing import Packer
from histopick.encoders.vit import SoftMoE
from histopick.errors import UnavailableError
from histopick.schemas.datasets import Shard, TileSettings
from histopick.schemas.training import TrainSettings
from histopick.training import batches, loop
from histopick.training.learner import Learner, dino_loss, scheduled
from tools.fixtures.miniatures import TINY_TRAINING, shaken, write_class_folders
from tools.fixtures.tasks import FolderUploads


def tiny(**changes):
    return TrainSettings.checked(TINY_TRAINING | changes)


@pytest.mark.parametrize(
    ("name", "experts", "millions"),
    [
        ("vit_small", 0, 21.6),
        ("vit_base", 0, 85.8),
        ("vit_small", 4, 42.9),
        ("vit_small", 32, 241.5),
        ("vit_small", 128, 922.3),
    ],
)
def test_parameter_counts_equal_the_papers(name, experts, millions):
    with torch.device("meta"):
        count = sum(p.numel() for p in encoders.create(name, experts=experts).parameters())
    assert count // 10**5 / 10 == millions


@pytest.mark.parametrize(("experts", "registers"), [(0, 4), (3, 0)])
def test_the_loader_reads_created_encoders_back(tmp_path, experts, registers):
    model = shaken(encoders.create("vit_tiny", experts=experts, registers=registers))
    torch.save(model.state_dict(), tmp_path / "model.pth")
    images = torch.randn(2, 3, 224, 224)
    through_timm = model.forward_features(images)[:, 0]
    torch.testing.assert_close(encoders.load(tmp_path / "model.pth")(images), through_timm)


def test_soft_moe_equals_its_formula():
    layer, batch = (
        shaken(SoftMoE(6, 10, 3)).double().requires_grad_(False),
        torch.randn(2, 5, 6).double(),
    )
    for x, y in zip(batch, layer(batch), strict=True):
        logits = torch.tensor(
            [[layer.scale * t @ s / t.norm() / s.norm() for s in layer.slots] for t in x]
        )
        dispatch = logits.exp() / logits.exp().sum(0)
        combine = logits.exp() / logits.exp().sum(1, keepdim=True)
        outputs = [
            F.gelu(dispatch[:, e] @ x @ layer.weight1[e] + layer.bias1[e]) @ layer.weight2[e]
            + layer.bias2[e]
            for e in range(3)
        ]
        torch.testing.assert_close(y, combine @ torch.cat(outputs))


@pytest.mark.parametrize("views", [2, 6])
def test_the_loss_equals_its_formula(views):
    student, teacher = torch.randn(views, 5, 7), torch.randn(2, 5, 7)
    terms = [
        -(teacher[t, n].softmax(0) * student[s, n].softmax(0).log()).sum()
        for t in range(2)
        for s in range(views)
        for n in range(5)
        if s != t
    ]
    torch.testing.assert_close(dino_loss(student, teacher), sum(terms) / len(terms))


def test_the_default_schedules_are_the_papers():
    paper = TrainSettings(batch=512)
    assert scheduled(paper, 0) == pytest.approx((0, 0.04, 0.992, 0.01))
    assert scheduled(paper, 10).learning_rate == pytest.approx(2e-4)
    assert scheduled(paper, 15)[1::2] == pytest.approx((0.22, 0.025))
    assert scheduled(paper, 130)[:2] == pytest.approx(((2e-4 + 1e-6) / 2, 0.4))
    assert scheduled(paper, 250) == pytest.approx((1e-6, 0.4, 1, 0.04))


def test_solarisation_equals_pillows():
    image = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    assert np.array_equal(solarised(image), ImageOps.solarize(Image.fromarray(image), 64))


def random_crops(seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randint(256, (2, 8, s, s, 3), dtype=torch.uint8, generator=generator)
        for s in (32, 16)
    ]


def test_a_step_moves_the_teacher_and_the_centre_and_spares_frozen_prototypes():
    learner, crops = Learner(tiny(warm_up_epochs=0), 2), random_crops(0)
    before = {key: tensor.clone() for key, tensor in learner.student.state_dict().items()}
    logits = learner.teacher(crops[:1])
    learner.learn(crops)
    torch.testing.assert_close(learner.centre, 0.01 * logits.mean((0, 1)))
    for key, student in learner.student.state_dict().items():
        assert torch.equal(student, before[key]) == (key in ("directions", "lengths")), key
        expected = 0.992 * before[key] + 0.008 * student
        torch.testing.assert_close(learner.teacher.state_dict()[key], expected, atol=2e-7, rtol=0)
    assert max(s["exp_avg"].norm() for s in learner.optimiser.state.values()) == pytest.approx(
        0.03, rel=1e-3
    )


def test_accumulation_gives_the_gradients_of_the_whole_batch():
    whole, parts = (Learner(tiny(micro_batch=size), 1) for size in (8, 3))
    for learner in (whole, parts):
        learner.learn(random_crops(0))
    assert parts.losses == pytest.approx(whole.losses)
    moments = (learner.optimiser.state_dict()["state"] for learner in (whole, parts))
    torch.testing.assert_close(*moments, atol=1e-6, rtol=1e-3)


def test_an_epoch_takes_each_tile_once_however_it_is_shared_or_resumed(monkeypatch):
    monkeypatch.setattr(batches, "WINDOW_SHARDS", 2)
    shards = [Shard(digest=f"{n}" * 64, count=count) for n, count in enumerate([9, 3, 7, 1, 14])]

    def steps(*options):
        return [[d.seed for d in step] for step in batches.Draws(tiny(), shards, Path, *options)]

    whole = steps(0)
    assert len(whole) == 3 * 4
    epochs = [[seed[2:] for step in whole[start : start + 4] for seed in step] for start in (0, 4)]
    assert [len(set(tiles)) for tiles in epochs] == [32, 32]
    assert epochs[0] != epochs[1]
    assert all(steps(first) == whole[first:] for first in range(13))
    assert steps(0, 1, 2) == [step[1::2] for step in whole]


class FolderHost:
    def __init__(self, folder, steps=math.inf):
        self.scratch, self.steps, self.updates, self.notes = folder, steps, [], []
        self.fetch = self.fetch_state = folder.joinpath
        self.record, self.note = self.updates.append, self.notes.append

    def put(self, file):
        shutil.copy(file, self.scratch / (digest := hashlib.sha256(file.read_bytes()).hexdigest()))
        return digest

    def advance(self, steps):
        if (left := self.steps - steps) < 0:
            raise KeyboardInterrupt
        self.steps = left


@pytest.fixture
def shards(tmp_path):
    sample = read_dataset(write_class_folders(tmp_path / "tiles"), labelled=False).sample(None)
    packer = Packer(FolderUploads(tmp_path), Memo(tmp_path / "memo"), Reporter(), for_training=True)
    return packer.pack(sample).training


def test_a_run_resumed_within_an_epoch_ends_with_the_same_weights(tmp_path, shards, monkeypatch):
    monkeypatch.setattr(loop, "STATE_EVERY_SECONDS", 0)
    unbroken, broken, resumed = (FolderHost(tmp_path, steps) for steps in (math.inf, 7, math.inf))
    loop.train(tiny(experts=2), shards, None, unbroken)
    with pytest.raises(KeyboardInterrupt):
        loop.train(tiny(experts=2), shards, None, broken)
    loop.train(tiny(experts=2), shards, broken.updates[-1].state, resumed)
    assert broken.updates + resumed.updates == unbroken.updates

    saved = [update.checkpoint for update in unbroken.updates if update.checkpoint]
    assert [(c.epoch, c.step) for c in saved] == [(1, 5), (2, 10), (3, 15)]
    last = read_checkpoint(tmp_path / saved[-1].weights)
    assert (last.epoch, last.loss, last.origin["settings"]["experts"]) == (3, saved[-1].loss, 2)
    assert last.branch("teacher").head()(torch.zeros(1, 64)).shape == (1, 8)
    last.save(tmp_path / "again")
    assert unbroken.put(tmp_path / "again") == saved[-1].weights


def test_training_waits_out_an_outage(tmp_path, shards, monkeypatch):
    monkeypatch.setattr(loop, "OUTAGE_PAUSE_SECONDS", 0)
    host, outage = FolderHost(tmp_path), iter([UnavailableError("down")] * 2)

    def record(update):
        for error in islice(outage, 1):
            raise error
        host.updates.append(update)

    host.record = record
    loop.train(tiny(), shards, None, host)
    assert [update.finished for update in host.updates] == [False, False, True]
    assert host.notes.count("Training waits: down") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 1e30}, "NaN or infinite in epoch 1"),
        (
            {
                "epochs": 9,
                "teacher_temperature": 99,
                "final_teacher_temperature": 99,
                "student_temperature": 100,
            },
            r"collapsed: up to epoch 4, .* ln\(32\) = 3.466",
        ),
    ],
)
def test_a_failed_run_is_named(tmp_path, shards, changes, message):
    with pytest.raises(HistopickError, match=message):
        loop.train(tiny(**changes), shards, None, FolderHost(tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rat": 1}, "learning_rat: no such field"),
        ({"warm_up_epochs": 3}, "less than epochs"),
        ({"teacher_temperature": 0.2}, "below the student's"),
        ({"crops": {"local_size": 100}}, "multiple of 16"),
        ({"crops": {"global_scale": [1, 0.4]}}, "least and the largest"),
    ],
)
def test_impossible_settings_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        tiny(**changes)


def test_the_nine_configs_are_valid_and_distinct():
    configs = [tomllib.loads(f.read_text()) for f in Path(__file__).parents[2].glob("configs/*")]
    runs = {(repr(TrainSettings(**c["train"])), repr(TileSettings(**c["tile"]))) for c in configs}
    assert len(runs) == 9
