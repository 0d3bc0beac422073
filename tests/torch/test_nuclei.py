import hashlib
import math
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from histopick.datasets.images import read_image
from histopick.datasets.masks import read_labels
from histopick.encoders import load
from histopick.methods.nuclei import instances, planning, training
from histopick.methods.nuclei.paper import PaperSegmenter
from histopick.methods.nuclei.samples import Samples, depth_target, offset_targets
from histopick.methods.nuclei.training import offset_loss
from histopick.schemas.settings import NucleiSettings
from histopick.scores import aji
from tools.fixtures import literal, miniatures
from tools.fixtures.tasks import task_for

SMALL_PAPER = {"decoder": "paper", "paper": {"width": 4, "epochs": 3, "batch": 2, "overlap": 0.25}}
SMALL_LIGHT = {"decoder": "light", "light": {"width": 16, "steps": 10, "batch": 4}}


@given(arrays(np.int32, (6, 7), elements=st.sampled_from([0, 1, 2, 300])))
def test_offset_targets_equal_a_loop_over_nuclei(labels):
    np.testing.assert_allclose(offset_targets(labels), literal.offset_targets(labels), atol=1e-6)


def test_depth_dips_where_two_nuclei_touch():
    labels = np.pad(np.tile([1] * 5 + [2] * 5, (9, 1)), 1)
    np.testing.assert_allclose(
        depth_target(labels)[5] * 3, [0, 1, 2, 3, 2, 1, 1, 2, 3, 2, 1, 0], 1e-6
    )


def test_the_loss_equals_its_four_terms():
    labels = miniatures.nuclei_image(0, (32, 40))[1]
    inside, offsets = labels > 0, offset_targets(labels)
    predicted = np.random.default_rng(0).normal(size=(3, 32, 40))
    p, errors = 1 / (1 + np.exp(-predicted[0])), predicted[1:] - offsets
    kernel = np.array([[x / (x * x + y * y or 1) for x in range(-2, 3)] for y in range(-2, 3)])
    slopes = [
        ndimage.correlate(e, k, mode="constant")
        for e, k in zip(errors, (kernel, kernel.T), strict=True)
    ]
    expected = (
        -np.log(np.where(inside, p, 1 - p)).mean()
        + (1 - 2 * (p * inside).sum() / (p.sum() + inside.sum()))
        + 2.5 * (errors**2).mean()
        + 8 * (np.array(slopes)[:, inside] ** 2).mean()
    )
    batch = (torch.tensor(maps).float()[None] for maps in (predicted, np.array([inside, *offsets])))
    assert offset_loss(*batch).item() == pytest.approx(expected, rel=1e-5)


def real_training_pairs(real_data):
    folder = real_data / "MoNuSeg/MoNuSeg 2018 Training Data"
    for file in sorted(folder.glob("Tissue Images/*.tif")):
        image = read_image(file)
        yield image, read_labels(folder / f"Annotations/{file.stem}.xml", image.shape, [], [])


def test_perfect_maps_separate_real_nuclei_that_touch(real_data):
    _, labels = next(real_training_pairs(real_data))
    inside = (labels > 0).astype(np.float32)
    merged = aji(labels, ndimage.label(inside)[0])
    by_offsets = aji(
        labels, instances.from_offsets(inside, offset_targets(labels), instances.AT_40X)
    )
    by_depth = aji(labels, instances.from_depth(inside, depth_target(labels), instances.AT_40X))
    assert min(by_offsets, by_depth) > max(merged, 0.8)
    nothing = np.zeros((2, 40, 40), np.float32)
    assert not instances.from_offsets(nothing[0], nothing, instances.AT_20X).any()
    assert not instances.from_depth(*nothing, instances.AT_20X).any()


@given(st.integers(16, 70), st.integers(16, 70), st.sampled_from([0, 0.5, 0.75]))
def test_blending_the_tiles_of_a_map_gives_the_map(height, width, overlap):
    whole = np.random.default_rng(0).random((2, height, width))
    tiles = [
        ((y, x), whole[:, y : y + 16, x : x + 16])
        for y, x in planning.corners((height, width), 16, overlap)
    ]
    np.testing.assert_allclose(planning.blend(tiles, whole.shape), whole, rtol=1e-5)


def test_token_maps_are_the_patch_tokens_of_evenly_spaced_blocks(tmp_path):
    model = miniatures.timm_vit(depth=8, reg_tokens=4)
    torch.save(model.state_dict(), tmp_path / "vit.pth")
    images = torch.randn(1, 3, 224, 224)
    options = {"norm": True, "intermediates_only": True}
    expected = model.forward_intermediates(images, [1, 3, 5, 7], **options)
    maps = load(tmp_path / "vit.pth").token_maps(images, normed=True)
    torch.testing.assert_close([m.permute(0, 3, 1, 2) for m in maps], expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("patch", "side"), [(14, 112), (16, 96)])
def test_pannuke_at_both_magnifications(tmp_path, patch, side):
    task = task_for(tmp_path, miniatures.write_pannuke(tmp_path / "data", tiles=1))
    views = list(planning.variants("p", NucleiSettings(), task.dataset.manifest))
    assert [(name, mpp) for name, _, mpp in views] == [("p_20x", 0.5), ("p_40x", 0.25)]
    (small, small_labels), (large, labels) = (Samples(task.dataset, v[1], patch)[0] for v in views)
    np.testing.assert_array_equal(
        large, task.dataset.tiles(task.dataset.manifest.shards[0])[0, 16:240, 16:240]
    )
    assert small.shape == (side, side, 3)
    inner = slice(112 - side, 112 + side, 2)
    np.testing.assert_array_equal(small_labels, labels[inner, inner])
    assert [
        v[0] for v in planning.variants("pannuke40", NucleiSettings(), task.dataset.manifest)
    ] == ["pannuke40"]


@pytest.mark.parametrize("nuclei", [SMALL_PAPER, SMALL_LIGHT], ids=["paper", "light"])
@pytest.mark.parametrize(("patch", "registers"), [(14, 0), (14, 4), (16, 0), (16, 4)])
def test_images_of_mixed_sizes_are_scored_whole(tmp_path, nuclei, patch, registers):
    data = miniatures.write_images_and_masks(
        tmp_path / "data/train", [(250, 61), (40, 40), (90, 100)]
    )
    miniatures.write_images_and_masks(data.parent / "test", [(61, 301), (33, 50)])
    task = task_for(
        tmp_path, data.parent, {"nuclei": nuclei}, patch_size=patch, reg_tokens=registers
    )
    outcome = task.evaluate(task.protocol)
    assert outcome.details == {"images": 2, "empty_images": 0}
    assert outcome.scores["aji"] == pytest.approx(outcome.samples["aji"].mean())
    assert len(outcome.files) == 2


def test_the_light_decoder_finds_what_the_tokens_show_and_nothing_else(tmp_path):
    data = miniatures.write_monuseg(tmp_path / "data")
    config = {"nuclei": {"decoder": "light", "light": {"width": 32, "steps": 150, "batch": 4}}}
    seeing, blind = (task_for(tmp_path / name, data, config, patch_size=16) for name in "ab")
    blind.embedder.encoder.patch_embed.proj.weight.data.zero_()
    assert seeing.evaluate(seeing.protocol).scores["aji"] > 0.5
    assert blind.evaluate(blind.protocol).scores["aji"] < 0.1
    seeing.discard_scratch()
    assert not list(seeing.cache.rglob("*.npy")), "the tokens are too large to keep"


@pytest.mark.parametrize("nuclei", [SMALL_PAPER, SMALL_LIGHT], ids=["paper", "light"])
def test_training_resumes_to_the_same_weights(tmp_path, monkeypatch, nuclei):
    monkeypatch.setattr(training, "SAVE_EVERY_SECONDS", 0)
    data, step, run = (
        miniatures.write_monuseg(tmp_path / "data"),
        training.Training._step,
        training.Training.run,
    )
    steps, digests, kill_at = [], [], math.inf

    def counted_step(self, model, optimiser, scaler, number, seed):
        if number == kill_at:
            raise KeyboardInterrupt
        steps.append(number)
        step(self, model, optimiser, scaler, number, seed)

    def recorded_run(self, model, task, seed):
        run(self, model, task, seed)
        digests.append(
            hashlib.sha256(
                b"".join(t.numpy().tobytes() for t in model.state_dict().values())
            ).digest()
        )

    def evaluate():
        task = task_for(tmp_path, data, {"nuclei": nuclei})
        task.evaluate(task.protocol)
        task.discard_scratch()

    monkeypatch.setattr(training.Training, "_step", counted_step)
    monkeypatch.setattr(training.Training, "run", recorded_run)
    evaluate()
    unbroken, kill_at = steps[:], 2
    with pytest.raises(KeyboardInterrupt):
        evaluate()
    kill_at = math.inf
    evaluate()
    assert steps == unbroken * 2
    assert digests[0] == digests[1]


def test_the_papers_decoder_overfits_a_few_real_tiles(tmp_path, real_data):
    pairs = [(i[:96, :96], m[:96, :96]) for i, m in real_training_pairs(real_data)][:3]
    for shade, split in enumerate(("train", "val", "test")):
        for number, (pixels, labels) in enumerate(pairs):
            image = pixels.copy()
            image[0, 0] = shade  # or they would be left out as copies
            miniatures.save_image(tmp_path / f"data/{split}/images/{number}.png", image)
            miniatures.save_image(
                tmp_path / f"data/{split}/masks/{number}.png", labels.astype(np.uint16)
            )
    settings = NucleiSettings(paper={"width": 8, "epochs": 150, "learning_rate": 5e-3})
    task = task_for(tmp_path, tmp_path / "data", patch_size=16)
    segmenter = PaperSegmenter(task, Samples(task.dataset, settings, 16), settings.paper, 0)

    def score():
        return np.mean(
            [aji(labels, segmenter.segment(image, instances.AT_40X)) for image, labels in pairs]
        )

    untrained = score()
    segmenter.fit(planning.splits(task.dataset.index, settings, 0)[0])
    assert untrained < 0.2
    assert score() > 0.75


def test_many_training_images_need_few_open_files(tmp_path):
    data = miniatures.write_images_and_masks(tmp_path / "data", [(64, 64)] * 130)
    task = task_for(tmp_path, data, {"nuclei": SMALL_LIGHT})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 80, limits[1])
    )
    try:
        assert task.evaluate(task.protocol).details["images"] == 26
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
