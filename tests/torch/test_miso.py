import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from histopick import InputError, miso
from histopick.miso import statistics
from histopick.miso.experiment import Experiment
from histopick.miso.generator import Generator, Recipe, write_images
from histopick.miso.learning import network, verdicts
from histopick.miso.patches import Patches, Verdicts
from histopick.miso.sources import find_sources, split_by_subject
from histopick.miso.statistics import image_scores
from histopick.schemas.miso import miso_settings
from tools.fixtures import literal
from tools.fixtures.miniatures import TINY_MISO, save_image, tissue_on_glass

SCENARIOS = ("EVP", "DSP", "MD", "EVSP", "GSP", "FM")


def quick(scenario, **config):
    return miso_settings(scenario, "quick", config)


def pair(scenario, **recipe):
    """Both classes of one shape, in [0, 1], and that shape."""
    generator = Generator(quick(scenario), [])
    images = [generator.image(Recipe("train", 1, label, **recipe)) / 255 for label in (0, 1)]
    return *images, Generator(quick("EVP"), []).foreground(Recipe("train", 1, 0))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_splits_are_balanced_and_of_the_published_size(scenario):
    recipes = Generator(quick(scenario), []).recipes("test")
    assert Counter(r.label for r in recipes) == dict.fromkeys(
        (0, 1), 56 if scenario == "MD" else 48
    )
    assert len({r.name for r in recipes}) == len(recipes)
    apart = Generator(quick(scenario, split_by_shape=True), [])
    train, test = ({r.shape for r in apart.recipes(split)} for split in ("train", "test"))
    assert train & test == ({0} if scenario == "MD" else set())


def test_pixels_follow_each_scenarios_rule():
    cold, hot, mask = pair("EVP")
    assert ({*cold[mask]}, {*hot[mask]}, {*hot[~mask]}) == ({0}, {1}, {0, 1})
    assert hot[~mask].mean() == pytest.approx(0.5, abs=0.01)
    fuzzy_cold, fuzzy_hot, _ = pair("EVP", fuzzy=True)
    assert [fuzzy_cold[mask].mean(), fuzzy_hot[mask].mean()] == pytest.approx([0.1, 0.9], abs=0.01)
    assert np.array_equal(fuzzy_hot[~mask], hot[~mask])

    low, high, _ = pair("DSP")
    assert (low[mask].min(), low[mask].max(), high[mask].min(), high[mask].max()) == (
        0,
        0.4,
        0.6,
        1,
    )
    assert low[mask].mean() == pytest.approx(0.2, abs=0.005)
    assert [image[mask].mean() for image in pair("EVSP")[:2]] == pytest.approx([0.3, 0.7], abs=0.02)
    solid, fractal, _ = pair("FM")
    assert solid[mask].all()
    assert 0.6 < fractal[mask].mean() < 0.85

    innocent, guilty, _ = pair("GSP")
    disc = Generator(quick("GSP"), []).salient(Recipe("train", 1, 1))
    assert np.array_equal(guilty, innocent * ~disc)
    assert 33 <= np.sqrt(disc.sum() / np.pi) <= 100


def test_a_seed_gives_the_same_images_on_any_number_of_workers(tmp_path):
    def files(workers, seed):
        folder = tmp_path / f"{workers}-{seed}"
        write_images(
            Generator(quick("MD", **TINY_MISO, seed=seed), []), folder, workers, lambda _: None
        )
        return {
            path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")
        }

    one = files(1, 0)
    assert one == files(4, 0) != files(1, 1)
    assert (
        len({content for name, content in one.items() if name.startswith(("train", "test"))}) == 48
    )
    assert len({content for name, content in one.items() if name.startswith("masks")}) == 12


@pytest.mark.parametrize("shape", [(200, 270), (128, 144), (31, 500), (8, 8)])
def test_patching_and_published_stitching_equal_literal_versions(shape):
    random = np.random.default_rng(0)
    image = literal.miso_image(np.add(*np.indices(shape)) < 150, random)
    expected = literal.miso_patches(image, 32)
    patches = Patches.of((255 * image).astype(np.uint8), 32).without_background(quick("EVP"))
    keys = [(r % 2, r // 2, c // 2) for r, c in zip(patches.rows, patches.columns, strict=True)]
    assert dict(zip(keys, patches.means, strict=True)) == pytest.approx(expected)
    assert [patches.cut(image, n).mean() for n in range(len(patches))] == pytest.approx(
        patches.means
    )

    grids = np.full((2, shape[0] // 32 + 1, shape[1] // 32 + 1), -1.0)
    for key, mean in expected.items():
        grids[key] = mean
    first, second = grids.repeat(2, axis=1).repeat(2, axis=2)
    stitched = (np.pad(first, (0, 1)) + np.pad(second, (1, 0))) / 2
    np.testing.assert_allclose(patches.stitch_as_published(patches.means, -1), stitched, atol=1e-12)


def scores_of(scenario, label, judge, **config):
    experiment, recipe = (
        Experiment(quick(scenario, patch=48, **config), [], None),
        Recipe("test", 2, label),
    )
    image = experiment.generator.image(recipe)
    patches = Patches.of(image, 48).without_background(experiment.settings)
    maps = experiment.maps(recipe, patches, judge(patches))
    return {
        name: (statistics.continuous_statistics if name == "pcm" else statistics.binary_statistics)(
            *pair
        )
        for name, pair in maps.items()
    }


@pytest.mark.parametrize("scenario", ["EVP", "DSP", "EVSP"])
@pytest.mark.parametrize("label", [0, 1])
def test_a_perfect_model_scores_perfectly_and_a_random_one_at_chance(scenario, label):
    def perfect(patches):
        return Verdicts(patches.means, {"ssm": np.ones(len(patches))})

    scores = scores_of(scenario, label, perfect)
    assert [scores["ppm"]["dice"], scores["ssm"]["dice"], scores["pcm"]["ssim"]] == pytest.approx(
        [1] * 3
    )
    assert [scores["pcm"]["mae"], scores["ppm"]["scagnostics"]] == pytest.approx([0, 0], abs=1e-9)
    as_published = scores_of(scenario, label, perfect, published_maps=True)
    assert (as_published["ppm"]["dice"] < 1) == (label == 0), "its slips cost the cold class"

    random = np.random.default_rng(0)
    guesses = [
        scores_of(scenario, label, lambda p: Verdicts(random.random(len(p)), {})) for _ in range(8)
    ]
    # Most cells have two patches, which must both be right.
    assert np.mean([guess["ppm"]["sensitivity"] for guess in guesses]) == pytest.approx(
        0.32, abs=0.08
    )


def test_the_truth_of_gsp_is_its_disc():
    scores = scores_of("GSP", 1, lambda p: Verdicts(p.means, {"ssm": 0.5 - p.means.clip(max=0.5)}))
    assert list(scores) == ["ssm"]
    assert scores["ssm"]["overlap"] > 0.9


def test_the_six_rules():
    p = np.array([0.9, 0.6, 0.2, 0.05, *[0.49] * 20])
    patches = Patches(32, (40, 40), np.array([0, 9, 10, 10, *[30] * 20]), np.zeros(24, int), p)
    assert image_scores(patches, p) == pytest.approx(
        {
            "top_20": 2 / 20,
            "mil": 0.9,
            "majority": 2 / 24,
            "weighted": 1.5 / 24,
            "caucus_max": (0.9 + 0.2 + 0.49) / 3,
            "caucus_majority": 1 / 3,
        }
    )


def test_the_published_networks_have_their_sizes():
    with torch.device("meta"):
        stock = network(miso_settings("MISO-2", "paper", {"network": "vgg19"}))
        attention = network(miso_settings("EVP", "paper", {}))
        with FlopCounterMode(display=False) as counter:
            attention(torch.zeros(2, 1, 96, 96))
    # torchvision's VGG-19, less two input channels and 998 classes.
    assert sum(p.numel() for p in stock.parameters()) == 143_667_240 - 2 * 64 * 9 - 998 * 4097
    assert counter.get_total_flops() / 2 == pytest.approx(70e9, rel=0.05)


def test_explanations_equal_their_definitions():
    model, image = (
        network(quick("EVP")).eval(),
        np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8),
    )
    said = verdicts(model, image, Patches.of(image, 32), 4, explain=True)
    pixels = torch.tensor(image[None, None] / 255).float().requires_grad_()
    middle = model.stages[1](model.stages[0](pixels))
    attention = model.scorers[1](middle + model.summary(model.stages[2](middle)))
    model(pixels)[0, 1].backward()
    assert said.explanations["ssm"] == pytest.approx([pixels.grad.abs().mean().item()], rel=1e-4)
    assert said.explanations["sam"] == pytest.approx([attention.abs().mean().item()], rel=1e-4)

    plain = nn.Sequential(
        nn.Conv2d(1, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
    )
    nn.init.constant_(plain[0].weight, 1), nn.init.constant_(plain[3].weight, 2)
    cam = (2 / 32**2 * plain[0](pixels)).sum(1).relu().mean().item()
    assert verdicts(plain, image, Patches.of(image, 32), 4, explain=True).explanations[
        "cam"
    ] == pytest.approx([cam], rel=1e-4)


def test_a_users_model_is_trained_and_gets_a_page(home, tmp_path):
    model = type("<b>Mine", (nn.Sequential,), {})(
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2)
    )
    config = TINY_MISO | {
        "learning_rate": 0.5,
        "epochs": 30,
        "early_stopping": True,
        "shapes": 3,
        "unfiltered": True,
    }
    card = miso.run("EVP", model=model, profile="quick", config=config, output=tmp_path)
    document = json.loads((tmp_path / "report.json").read_text())
    assert (document["image"]["auroc"], list(document["maps"])) == (1, ["ppm", "pcm", "ssm"])
    assert document["maps"]["ppm"]["sensitivity"]["mean"] > 0.8
    assert 4 <= len(card.losses) < 30
    assert "&lt;b&gt;Mine" in (page := (tmp_path / "report.html").read_text())
    assert "<b>" not in page
    with pytest.raises(InputError, match=r"to \(N, 2\) logits"):
        miso.run("EVP", model=nn.Flatten(), profile="quick", config=TINY_MISO)


def test_a_resumed_run_gives_the_same_card(tmp_path):
    states, settings = [], quick("FM", **TINY_MISO | {"epochs": 2, "network": "vgg19"})
    unbroken = Experiment(settings, [], tmp_path, save=states.append)
    card = unbroken.run(None, None)
    assert replace(unbroken, saved=states[0]).run(None, None) == card
    assert len(states) == 3


@pytest.mark.parametrize(
    ("scenario", "pixels", "message"),
    [
        ("EVP", np.zeros((40, 40)), r"0\.png is blank"),
        (
            "GSP",
            np.pad(np.zeros((30, 30)), 5, constant_values=255),
            r"0\.png has no room for GSP's disc",
        ),
        ("EVP", np.repeat([[0, 255]], 200, axis=1), "no patches to train on"),
        ("MISO-2", np.eye(40), "two classes"),
    ],
)
def test_bad_images_are_named(home, tmp_path, scenario, pixels, message):
    save_image(tmp_path / "own/a/0.png", pixels.astype(np.uint8))
    with pytest.raises(InputError, match=message):
        miso.run(scenario, profile="quick", config=TINY_MISO, images=tmp_path / "own")


def test_miso_2_is_split_by_subject_and_an_empty_image_scores_0(home, tmp_path):
    for n in range(12):
        pixels = tissue_on_glass(n, (64, 96 if n % 2 else 144)) * np.uint8(n not in (0, 2))
        save_image(tmp_path / "own" / "AS"[n % 2] / f"subject{n // 4}{n % 2}_{n}.png", pixels)
    sources = find_sources(quick("MISO-2"), tmp_path / "own", r"subject\d+")
    parts = split_by_subject(sources, 0)
    assert not {sources[n].subject for n in parts.train} & {sources[n].subject for n in parts.test}
    card = miso.run(
        "MISO-2",
        profile="quick",
        config=TINY_MISO,
        images=tmp_path / "own",
        group_regex=r"subject\d+",
    )
    assert card.test_images == 4
    assert card.warnings[0].startswith(
        "A/subject00_0.png, A/subject00_2.png: smaller than a patch, or all"
    )
