import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage.color import rgb_from_hed
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

import histopick
from histopick.datasets.splits import repeated_splits
from histopick.errors import InputError
from histopick.evaluation.methods import method_named
from histopick.evaluation.review import shortages
from histopick.methods import few_shot, rank, regression, robustness, semantic_head, survival
from histopick.methods.linear import linear_probe
from histopick.methods.semantic import SemanticSettings
from histopick.methods.slide import slide_probe
from histopick.methods.survival import PartialLikelihood
from histopick.schemas.datasets import Index
from histopick.schemas.settings import (
    LinearSettings,
    LocalitySettings,
    SlideSettings,
    StainSettings,
)
from histopick.scores import concordance, robustness_index
from histopick.selection.summary import Summary
from tools.fixtures.miniatures import timm_vit, write_class_folders
from tools.fixtures.tasks import task_for


@dataclass
class Given:
    """A task whose features are given."""

    features: np.ndarray
    rows: Index
    tiles: np.ndarray | None = None
    seed: int = 0

    def class_tokens(self, wanted):
        return self.features[:wanted].astype(np.float32)

    def index(self, wanted):
        return self.rows.first(wanted)

    def tile_counts(self, wanted):
        return np.ones(len(self.features)) if self.tiles is None else self.tiles


def index_of(count, attributes=None, **columns):
    def texts(lists):
        return {name: ["" if v != v else str(v) for v in values] for name, values in lists.items()}

    return Index(
        paths=[f"{n}.png" for n in range(count)],
        attributes=texts(attributes or {}),
        **texts(columns),
    )


def crossed(classes=3, sites=4, each=12):
    """Labels, sites, and three slides at each site."""
    label, site, number = np.indices((classes, sites, each)).reshape(3, -1)
    return label, site, site * 3 + number % 3


def literal_index(features, labels, sites, groups, k):
    unit, same_class, same_site = normalize(features.astype(float)), 0, 0
    for i in range(len(unit)):
        others = [j for j in range(len(unit)) if groups[j] != groups[i]]
        distances = np.linalg.norm(unit - unit[i], axis=1)
        for j in sorted(others, key=distances.__getitem__)[:k]:
            same_class += labels[j] == labels[i] and sites[j] != sites[i]
            same_site += labels[j] != labels[i] and sites[j] == sites[i]
    return same_class / (same_class + same_site)


@pytest.mark.parametrize(("k", "offset"), [(1, 0), (3, 0), (11, 1000), (200, 0), (400, 0)])
def test_the_robustness_index_equals_a_literal_loop(k, offset):
    labels, sites, slides = crossed(each=27)
    features = (
        np.random.default_rng(0).normal(size=(len(labels), 9))
        + np.eye(9)[labels]
        + np.eye(9)[4 + sites]
    )
    features += offset  # nearly collapsed
    for groups in (slides, None):
        expected = literal_index(
            features, labels, sites, range(len(labels)) if groups is None else groups, k
        )
        assert robustness_index(features, labels, sites, groups, k) == pytest.approx(
            expected, abs=1e-9
        )
    task = Given(features, index_of(len(labels), labels=labels, sites=sites, groups=slides))
    outcome = robustness.evaluate(task, robustness.RobustnessSettings(k=k))
    assert outcome.scores["ri"] == pytest.approx(
        literal_index(task.class_tokens(None), labels, sites, slides, k)
    )


def test_features_of_only_the_site_give_0_and_of_only_the_class_1_however_unbalanced():
    random = np.random.default_rng(0)
    labels, sites = (
        random.choice(3, 900, p=[0.7, 0.2, 0.1]),
        random.choice(3, 900, p=[0.6, 0.3, 0.1]),
    )
    rows = index_of(900, labels=labels, sites=sites, groups=sites * 5 + np.arange(900) % 5)
    noise, settings = random.normal(0, 0.1, (900, 3)), robustness.RobustnessSettings(repeats=5)
    found = [
        robustness.evaluate(Given(f + noise, rows), settings)
        for f in (np.eye(3)[sites], np.eye(3)[labels], 0)
    ]
    assert [o.scores["ri"] for o in found] == pytest.approx([0, 1, 5 / 9], abs=0.04)
    assert found[2].details["chance"] == pytest.approx(5 / 9, abs=0.01)  # less a fifth of its site
    assert (len(found[2].repeated), np.std(found[2].resampled) > 0) == (5, True)
    first = found[0].samples["items"][found[0].samples["repeat"] == 0]
    _, in_cell = np.unique(labels[first] * 3 + sites[first], return_counts=True)
    assert in_cell.tolist() == [sum((labels == 1) & (sites == 1))] * 4, "the rarest are left out"


def test_robustness_says_what_it_leaves_out_and_refuses_a_class_that_is_a_site():
    labels, sites, _ = crossed()
    labels = np.where((labels == 2) & (sites > 0), 0, labels)
    settings = robustness.RobustnessSettings()
    said = " ".join(
        robustness.check(index_of(144, labels=labels, sites=sites, groups=sites), settings, 0)
    )
    assert "leaves out the classes 2." in said
    assert "12 tiles of each of 2 classes at each of 4 sites: 96 of 144" in said
    assert "a site has only one patient or slide" in said
    with pytest.raises(InputError, match="cannot be told from its sites"):
        robustness.check(index_of(144, labels=sites, sites=sites), settings, 0)
    with pytest.raises(InputError, match="`site` column"):
        robustness.check(index_of(144, labels=labels), settings, 0)


@pytest.mark.filterwarnings("ignore")  # scikit-learn's, of a class with one example
def test_few_shot_equals_scikit_learns_nearest_centroid():
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [60, 40, 15])
    task = Given(
        random.normal(size=(115, 8)) + 1.5 * np.eye(8)[labels] + 3, index_of(115, labels=labels)
    )
    settings, expected = (
        few_shot.FewShotSettings(repeats=2, draws=3),
        {n: [] for n in few_shot.SHOTS},
    )
    for parts in repeated_splits(task.rows, settings, 0, validate=False):
        points = normalize(task.features - task.features[parts.train].mean(axis=0))
        for draw in few_shot.examples(parts, 3):
            assert [len({*own} & {*parts.train}) for own in draw] == [16, 16, 12]
            for name, shots in few_shot.SHOTS.items():
                rows = np.concatenate([own[:shots] for own in draw])
                decided = (
                    NearestCentroid().fit(points[rows], labels[rows]).predict(points[parts.test])
                )
                expected[name].append(f1_score(labels[parts.test], decided, average="weighted"))
    scores = few_shot.evaluate(task, settings).scores
    assert scores == pytest.approx({name: np.mean(values) for name, values in expected.items()})
    assert scores["f1"] > scores["f1_1_shot"]
    assert (
        "(12 of 2), so all of those are used. It needs 16"
        in few_shot.check(task.rows, settings, 0)[-1]
    )


@pytest.mark.parametrize("count", [25, 200])  # fewer and more than the features
def test_regression_equals_scikit_learns_ridge_on_whole_patients(count):
    random = np.random.default_rng(0)
    features = random.normal(size=(count, 30)) @ random.normal(size=(30, 30))
    truth = features[:, :2] * [1, 100] + random.normal(size=(count, 2)) * [3, 100]
    truth[::9, 1] = math.nan
    columns = {"a": truth[:, 0], "b": truth[:, 1], "note": ["x"] * count, "same": [1] * count}
    task = Given(features, index_of(count, columns, groups=np.arange(count) % 12))
    settings = regression.RegressionSettings(repeats=2, components=10, strengths=[0.5])
    outcome, expected = regression.evaluate(task, settings), []
    for repeat in (0, 1):
        test = outcome.samples["items"][outcome.samples["repeat"] == repeat]
        train = np.setdiff1d(np.arange(count), test)
        assert not {*test % 12} & {*train % 12}
        points = (
            make_pipeline(StandardScaler(), PCA(10, svd_solver="full"))
            .fit(features[train])
            .transform(features)
        )
        for column in truth.T:
            fitted, tested = (rows[~np.isnan(column[rows])] for rows in (train, test))
            predicted = (
                Ridge(0.5 * len(fitted)).fit(points[fitted], column[fitted]).predict(points[tested])
            )
            expected.append(np.corrcoef(predicted, column[tested])[0, 1])
    assert outcome.scores["pearson"] == pytest.approx(np.mean(expected), abs=1e-5)
    assert [*outcome.details["targets"]] == ["a", "b"]
    assert regression.evaluate(replace(task, features=features * 0 + 0.3), settings).scores == {
        "pearson": 0
    }


def test_regression_names_its_targets_and_what_is_none():
    columns = {"Gene": [f"{n},5" for n in range(30)], "typo": [*range(29), "1O"], "x": range(30)}
    rows, settings = (
        index_of(30, columns, labels=np.arange(30) % 3),
        regression.RegressionSettings(),
    )
    said = " ".join(regression.check(rows, settings, 0))
    assert "its targets are Gene." in said
    assert "not every cell of typo is a number" in said
    chosen = regression.targets_of(rows, regression.RegressionSettings(targets=["gene"]))[0]
    assert [(name, values[1]) for name, values in chosen.items()] == [("Gene", 1.5)]
    for targets, message in ((["typo"], "'1O' is not a number"), (["y"], "no column 'y'")):
        with pytest.raises(InputError, match=message):
            regression.check(rows, regression.RegressionSettings(targets=targets), 0)
    with pytest.raises(InputError, match="needs 15 or more"):
        regression.check(rows.first(9), settings, 0)


def cohort(count=80):
    """With tied times, tied risks and censoring."""
    random = np.random.default_rng(0)
    points = StandardScaler().fit_transform(random.normal(size=(count, 3))) * math.sqrt(
        1 - 1 / count
    )
    time = np.ceil(3 * random.exponential(np.exp(-points @ [1.5, -0.5, 0])))
    return points, time, (random.random(count) < 0.7).astype(int)


def test_cox_and_the_concordance_equal_lifelines():
    points, time, event = cohort()
    # From lifelines 0.30.3: CoxPHFitter(penalizer=0.1), and concordance_index(time, -risk, event).
    weights, index = [0.7721501, -0.4109971, 0.047881], 0.7054899948691636
    assert PartialLikelihood(points, time, event).fit(0.1) == pytest.approx(weights, abs=1e-5)
    assert concordance(time, event, points[:, 0].round()) == pytest.approx(index, abs=1e-12)
    assert math.isnan(concordance([1, 1], [1, 1], [0, 1]))
    with pytest.raises(InputError, match="only 0 and 1"):
        concordance([1, 2], [1, 2], [0, 1])


def test_survival_takes_the_mean_of_a_patients_tiles_and_finds_a_planted_risk():
    points, time, event = cohort(200)
    apart = np.random.default_rng(1).normal(
        0, 30, points.shape
    )  # cancels only if tiles are counted
    features, tiles = np.vstack([points + apart, points - apart / 3]), np.repeat([1, 3], 200)
    columns = {"Time": np.tile(time, 2), "event": np.tile(np.array(["Alive", "Dead"])[event], 2)}
    rows, settings = (
        index_of(400, columns, groups=np.arange(400) % 200),
        survival.SurvivalSettings(repeats=5),
    )
    outcome = survival.evaluate(Given(features, rows, tiles), settings)
    assert outcome.scores["cindex"] == pytest.approx(
        concordance(time, event, points @ [1.5, -0.5, 0]), abs=0.04
    )
    assert 0.01 < np.std(outcome.resampled) < 0.05
    assert survival.check(rows, settings, 0) == []
    shuffles = [np.tile(np.random.default_rng(n).permutation(points), (2, 1)) for n in range(8)]
    by_chance = [
        survival.evaluate(Given(each, rows), settings).scores["cindex"] for each in shuffles
    ]
    assert np.mean(by_chance) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"event": [1, 2] * 10}, "must be 1 or 0"),
        ({"event": [1] + [0] * 19}, "has 1 events. It needs 5"),
        ({"time": ["2021-03-04"] * 20}, "is not a number"),
        ({"groups": [0] * 20}, "different times or events"),
        ({"time": [math.nan, *range(19)]}, "1 of its patients have no time"),
        ({}, "only 10 events, so its C-index is mostly noise. It needs 50"),
    ],
)
def test_survival_refuses_or_warns_of_its_table(change, message):
    columns = {"time": range(20), "event": [0, 1] * 10, "groups": range(20)} | change
    groups = columns.pop("groups")
    try:
        said = survival.check(index_of(20, columns, groups=groups), survival.SurvivalSettings(), 0)
    except InputError as error:
        said = [str(error)]
    assert message in " ".join(said)


@dataclass
class Dense(Given):
    """Patches of 4 pixels, whose tokens show their class through noise."""

    masks: np.ndarray | None = None

    def masked_image(self, item):
        return np.zeros((*self.masks[item].shape, 3), np.uint8), self.masks[item]

    def patch_tokens(self, item):
        return self.features[item].astype(np.float16), 4


def test_semantic_dice_equals_scikit_learns_on_torchs_upsampling():
    random = np.random.default_rng(0)
    classes = random.integers(3, size=(6, 4, 5)).repeat(2, axis=1).repeat(2, axis=2)
    masks = np.array([0, 7, 90])[classes].repeat(4, axis=1).repeat(4, axis=2)[:, :30, :39]
    masks[:, :5] = 255
    rows = index_of(6, splits=["train"] * 4 + ["test"] * 2)
    task = Dense(np.eye(5)[classes] + random.normal(0, 0.3, (*classes.shape, 5)), rows, masks=masks)
    settings = SemanticSettings(ignore=255, repeats=3)
    outcome = semantic_head.evaluate(task, settings)
    parts = repeated_splits(rows, settings, 0, validate=False)[0]
    weights, bias = semantic_head._fit(task, semantic_head.Masks.of(task, settings, 6), parts)
    logits = torch.tensor(task.features[4:].astype(np.float16) @ weights.T + bias).permute(
        0, 3, 1, 2
    )
    predicted = np.array([0, 7, 90])[
        F.interpolate(logits, scale_factor=4, mode="bilinear").argmax(1)
    ]
    expected = f1_score(
        masks[4:, 5:].ravel(), predicted[:, 5:30, :39].ravel(), labels=[7, 90], average="macro"
    )
    assert 0.8 < outcome.scores["dice"] == pytest.approx(expected, abs=1e-4)
    assert ([*outcome.details["by_class"]], len(outcome.repeated)) == (["7", "90"], 1)
    whole = semantic_head.evaluate(task, SemanticSettings(ignore=255, foreground=True))
    assert whole.details["by_class"]["foreground"] > 0.85


def test_each_site_is_scored_and_can_be_unseen():
    labels, sites, slides = crossed(classes=2, sites=3, each=60)
    signal = np.where(sites == 2, 1 - labels, labels)  # the third site stains the other way round
    features = np.random.default_rng(0).normal(0, 0.2, (360, 5)) + np.eye(5)[signal]
    features[:, 2:4] += np.eye(2)[labels] * (sites == 2)[:, None] * 3
    rows = index_of(360, labels=labels, sites=sites)
    seen = linear_probe(features, rows, LinearSettings(), 0)
    own = sites[seen.samples["items"]] == 1
    expected = f1_score(
        seen.samples["labels"][own], seen.samples["decided"][own], average="weighted"
    )
    assert seen.details["sites"]["1"] == pytest.approx(expected)
    unseen = linear_probe(features, rows, LinearSettings(unseen_sites=True), 0)
    assert unseen.details["sites"]["2"] < 0.5 < 0.9 < seen.details["sites"]["2"]
    for parts in repeated_splits(rows, LinearSettings(unseen_sites=True), 0):
        assert {*sites[parts.test]}.isdisjoint(sites[[*parts.train, *parts.validation]])

    few = index_of(36, labels=labels[::10], sites=sites[::10], groups=slides[::10])
    bags = list(features[::10, None].astype(np.float16))
    outcome, _ = slide_probe(
        bags, few, SlideSettings(unseen_sites=True, epochs=2, weight_decays=[0]), 0
    )
    assert (sorted(outcome.samples["items"]), [*outcome.details["sites"]]) == (
        [*range(36)],
        [*"012"],
    )
    with pytest.raises(InputError, match="only 2 has 1"):
        repeated_splits(
            index_of(360, labels=(sites == 2) * labels, sites=sites),
            LinearSettings(unseen_sites=True),
            0,
        )


@pytest.mark.parametrize(
    ("method", "kind", "count", "columns", "message"),
    [
        (
            "slide",
            "slides",
            12,
            {"labels": 2},
            "too few slides (6 of 0, 6 of 1), so even a perfect score may be luck. It needs 20",
        ),
        ("slide", "slides", 40, {"labels": 2, "groups": 38}, "too few patients (19 of 0, 19 of 1)"),
        ("slide", "slides", 40, {"labels": 2}, ""),
        (
            "regression",
            "slides",
            30,
            {},
            "only 30 slides, so even a high score may be luck. It needs 40",
        ),
        ("linear", "classes", 99, {"labels": 2, "groups": 9}, "only 9 patients or slides"),
        ("linear", "classes", 99, {"labels": 2, "sites": 2}, "only one class at 0, 1"),
        ("linear", "classes", 99, {"labels": 2, "sites": 3, "groups": 10}, ""),
    ],
)
def test_too_little_data_is_told_with_the_number_needed(method, kind, count, columns, message):
    rows = index_of(count, **{name: np.arange(count) % n for name, n in columns.items()})
    said = [*shortages(method_named(method), kind, rows)]
    assert [message in warning for warning in said] == [True] * bool(message)


def test_restaining_scales_each_stains_density_alone():
    def stained(haematoxylin, eosin):
        return (256 * np.exp(-np.array([haematoxylin, eosin]) @ rgb_from_hed[:2]) - 1).round()

    tile = stained(0.8, 0.5).astype(np.uint8)[None, None]
    np.testing.assert_allclose(
        rank.restained(tile, np.array([1.25, 0.6]))[0, 0], stained(1, 0.3), atol=2
    )


def test_the_diagnostics_equal_their_definitions(tmp_path):
    task = task_for(tmp_path, write_class_folders(tmp_path / "tiles", {"a": 10, "b": 10}))
    tiles = torch.tensor(task.dataset.read(task.dataset.manifest.shards[0])[:12])
    tokens = timm_vit().forward_features(task.embedder.encoder.normalise(tiles))
    expected = F.cosine_similarity(tokens[:, :1], tokens[:, 1:], dim=-1).mean().item()
    found = rank.patch_locality(task, LocalitySettings(tiles=12)).scores
    assert found == pytest.approx({"patch_locality": expected}, abs=1e-5)
    faint, strong = (
        rank.stain_stability(task, StainSettings(spread=s)).scores["stain_stability"]
        for s in (0.001, 0.9)
    )
    assert (faint, strong < 0.6) == (1, True)  # these tiles differ only in their tint


def test_a_conflict_and_a_diagnostic_are_put_into_words(tmp_path):
    epochs = np.arange(5, 105, 5)
    table = {
        "epoch": epochs,
        "crc_f1": 0.9 - ((epochs - 80) / 200) ** 2,
        "crc_ri": 0.7 - ((epochs - 30) / 150) ** 2,
    }
    table |= {"stain_stability": 1 - epochs / 250, "patch_locality": epochs / 200}
    selection = histopick.select(table)
    best = selection.recommended
    assert best.conflict.startswith(
        "Accuracy (crc_f1) peaks at epoch 80, and robustness (crc_ri) at epoch 30"
    )
    assert "gives up 0.06" in best.conflict
    assert best.conflict in Summary(selection).grounds
    assert f"stain_stability went from {1 - best.epoch / 250:.2f} to 0.60" in best.reason
    assert "patch_locality" not in best.reason, "no dense task has declined"
    assert selection.columns["stain_stability"] == "ignored"
    files = histopick.report(selection, tmp_path / "report.html", charts=tmp_path)
    assert {"trade_off.svg", "diagnostics.svg"} < {file.name for file in files}
    assert histopick.select(table | {"crc_ri": table["crc_f1"] - 0.2}).recommended.conflict is None


def test_every_site_gets_its_turn_and_no_patient_is_on_both_sides():
    labels, sites, slides = crossed(classes=2, sites=3, each=12)
    rows = index_of(72, labels=labels, sites=sites, groups=slides)
    assert {
        *np.concatenate(
            [sites[p.test] for p in repeated_splits(rows, LinearSettings(repeats=5), 0)]
        )
    } == {0, 1, 2}
    patients = np.where(slides % 3, slides, 99)  # one was scanned at every site
    rescanned = index_of(72, labels=labels, sites=sites, groups=patients)
    for parts in repeated_splits(rescanned, LinearSettings(unseen_sites=True), 0):
        assert (
            {*patients[parts.test]} & {*patients[[*parts.train, *parts.validation]]},
            parts.warnings,
        ) == (set(), [])
    with pytest.raises(InputError, match="none is left to train on"):
        repeated_splits(
            index_of(72, labels=labels, sites=sites, groups=slides % 3),
            LinearSettings(unseen_sites=True),
            0,
        )


def test_a_small_cell_a_lone_slide_or_tight_clusters_do_not_spoil_the_index():
    labels, sites, slides = crossed(classes=3, sites=3, each=60)
    keep = (labels + sites < 4) | (np.arange(540) % 60 < 5)
    slides = np.where(sites == 0, 0, slides)
    rows = index_of(keep.sum(), labels=labels[keep], sites=sites[keep], groups=slides[keep])
    design = robustness.design_of(rows, k=11)
    assert (design.classes, design.sites, design.size, design.groups is None) == (
        ["0", "1"],
        ["1", "2"],
        60,
        False,
    )
    features = np.hstack([9 * np.eye(3)[labels], np.eye(3)[sites]])[keep]
    outcome = robustness.evaluate(Given(features, rows), robustness.RobustnessSettings())
    assert (outcome.scores["ri"], "took more neighbours" in outcome.warnings[0]) == (1, True)


def test_regression_leaves_out_places_and_ids_and_asks_about_a_patients_facts():
    def targets(*names):
        rows = index_of(30, dict.fromkeys(names, range(30)))
        return [*regression.targets_of(rows, regression.RegressionSettings())[0]]

    places = ("x", "Y", "array_row", "pxl_col_in_fullres", "tileX", "Unnamed: 0", "spot_id", "ID")
    places += ("XMIN", "ROW", "X1", "Centroid X µm", "cx", "x_level0", "case_number", "fold0")
    assert targets(*places, "ESR1", "MAX", "ID1", "ki67") == ["ESR1", "MAX", "ID1", "ki67"]
    assert targets("x", "age") == ["age"]
    with pytest.raises(InputError, match="unclear whether age should be predicted"):
        targets("age", "ESR1")
