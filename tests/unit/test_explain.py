"""Signal, noise, the floor and what lost, on tables and predictions whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import histopick
from histopick.render import Selection
from histopick.render.charts.figures import selection_figures
from histopick.render.charts.rendering import rendered
from histopick.schemas.common import Position
from histopick.schemas.datasets import Index
from histopick.selection.losses import Paired, losses_in, merit_of
from histopick.selection.selecting import make_selection
from histopick.selection.summary import Summary
from histopick.tables.table import Floor
from validation.signals import judged
from validation.simulation import as_table

TIME = np.linspace(0, 1, 40)
NOISE = np.random.default_rng(0).normal(size=(4, 40))
TABLE = {
    "epoch": np.arange(40),
    "moving_f1": 0.8 - 0.3 * (TIME - 0.5) ** 2 + 0.004 * NOISE[0],
    "noisy_aji": 0.5 + 0.02 * NOISE[1],
    "noisy_aji_stderr": np.full(40, 0.02),
    "easy_auc": (0.997 + 0.001 * NOISE[2]).clip(max=1),
    "still_dice": 0.6 + 0.0005 * NOISE[3],
}


def test_each_benchmark_gets_its_verdict_and_its_remedy():
    found = histopick.explain(TABLE).benchmarks
    assert {name: (q.verdict, q.remedy and q.remedy.more) for name, q in found.items()} == {
        "moving_f1": ("informative", None),
        "noisy_aji": ("noise", "patients"),
        "easy_auc": ("saturated", "difficulty"),
        "still_dice": ("noise", "difficulty"),
    }
    moving, noisy = found["moving_f1"], found["noisy_aji"]
    assert moving.signal == pytest.approx((0.3 * (TIME[10:] - 0.5) ** 2).std(), rel=0.15)
    assert moving.noise == pytest.approx(0.004, rel=0.3)
    power = stats.norm.sf(stats.norm.isf(0.025), noisy.detectable / noisy.noise / 2**0.5)
    assert power == pytest.approx(0.8)
    assert 0.02 / noisy.remedy.times**0.5 < noisy.remedy.noise < 0.6 * noisy.noise
    assert (moving.random_weights, moving.above_random) == (None, None)


def test_units_and_directions_change_no_verdict():
    plain = histopick.explain({"epoch": TABLE["epoch"], "a_f1": TABLE["moving_f1"]})
    error = histopick.explain({"epoch": TABLE["epoch"], "a_mae": 1000 * (1 - TABLE["moving_f1"])})
    own, other = plain.benchmarks["a_f1"], error.benchmarks["a_mae"]
    assert (other.verdict, other.signal) == (own.verdict, pytest.approx(1000 * own.signal, 0.05))


@pytest.mark.parametrize(("shape", "least", "most"), [("early rise", 0, 2), ("peaking", 27, 30)])
def test_only_what_moves_after_the_first_rise_is_informative(shape, least, most):
    assert least <= sum(judged(shape, 20, False, n)["informative"] for n in range(30)) <= most


def test_what_is_level_after_a_quarter_of_the_steps_has_no_signal():
    steps = np.array([*2 ** np.arange(11), *range(10_000, 100_001, 10_000)])
    for level in (0.3, 0.7, 0.8):
        table = {"step": steps, "a_f1": level * (steps / 1000).clip(max=1) ** 0.2}
        assert histopick.explain(table).benchmarks["a_f1"].verdict == "noise"


def test_a_few_scores_with_no_error_get_no_verdict_and_several_runs_no_explanation():
    few = {name: column[::10] for name, column in TABLE.items()}
    found = histopick.explain(few).benchmarks
    assert (found["moving_f1"].verdict, found["moving_f1"].noise) == ("too_few_checkpoints", None)
    assert found["noisy_aji"].verdict == "noise"
    with pytest.raises(histopick.InputError, match="one at a time"):
        histopick.explain({"a": few, "b": few})


def test_a_collapse_is_named_in_place_of_the_stains():
    table = TABLE | {"stain_stability": 1 - 0.8 * TIME, "rankme": np.full(40, 8.7)}
    assert "stain" in histopick.explain(table).changes[-1]
    table |= {"lidar": np.where(TIME < 0.1, 30, 12), "rankme": np.where(TIME < 0.8, 8.7, 1.3)}
    change, decline = (selection := histopick.select(table)).explanation.changes
    assert "moving_f1 by 0.07" in decline
    assert "rankme went from 8.7 to 1.3" in change
    assert selection.recommended.reason.endswith(change)


@pytest.mark.parametrize(
    ("floors", "above"),
    [((0.3, 0.2), [True, True]), ((0.3, 0.49), [True, False]), ((0.9, 0.6), [False, False])],
)
def test_an_alarm_comes_first_unless_it_is_surely_above_every_floor(floors, above):
    table = as_table(TABLE)
    for name, floor in zip(names := ["moving_f1", "noisy_aji"], floors, strict=True):
        table.columns[name] = replace(table.columns[name], floor=Floor(floor, np.zeros(0)))
    selection = Selection.of(make_selection(table))
    assert [selection.explanation.benchmarks[name].above_random for name in names] == above
    alarm = Summary(selection).alarm or ""
    assert [name not in alarm for name in names] == above
    assert repr(selection).startswith(alarm or "Use epoch")
    assert selection.recommended == make_selection(as_table(TABLE)).recommended
    charts = [selection_figures(selection, raw=raw)["metrics"] for raw in (False, True)]
    for spec in (*charts, selection.plot().spec):
        assert rendered(spec, "svg").decode().count(">random") == 4  # each with its halo


def lost(before, after, groups=None, sites=None):
    """Of 600 items in three classes, given which of them are right."""
    labels = np.arange(600) % 3
    samples = [
        {"items": np.arange(600), "labels": labels, "decided": (labels + ~right) % 3}
        for right in (before, after)
    ]
    index = Index(paths=[""] * 600, groups=groups, sites=sites)
    merits = tuple(merit_of(each, "f1", 1) for each in samples)
    paired = Paired("crc", 1, index, ["ADI", "MUS", "STR"], *samples, merits)
    return losses_in([paired], Position("epoch", 50))


def test_a_loss_is_named_with_mcnemars_interval_and_its_mistakes():
    items, right = np.arange(600), np.ones(600, bool)
    found = lost(right, ~((items % 3 == 2) & (items < 120)))
    [loss] = found.parts
    reach = stats.norm.isf(0.025 / 4) * 40**0.5 / 200
    assert (loss.name, loss.items, loss.change) == ("STR", 200, -0.2)
    assert loss.interval == pytest.approx((-0.2 - reach, -0.2 + reach))
    assert found.sentences == ["Since epoch 50, crc loses most on STR."]
    assert [(m.item, m.label, m.predicted) for m in found.mistakes] == [
        (item, "STR", "ADI") for item in range(2, 36, 3)
    ]
    assert lost(right, items > 2) == lost(right, right) == type(found)()


def test_one_patients_tiles_are_no_loss_of_a_site_but_many_patients_are():
    items, right = np.arange(600), np.ones(600, bool)
    groups, sites = [f"p{n // 20}" for n in items], [f"site {n // 300}" for n in items]
    assert not lost(right, items >= 20, groups, sites).parts
    found = lost(right, (items >= 300) | (items % 20 > 1), groups, sites)
    assert [loss.name for loss in found.parts if loss.kind == "site"] == ["site 0"]


def test_chance_alone_seldom_names_a_loss():
    right = np.random.default_rng(0).random((200, 2, 600)) < 0.8
    sites = [f"site {n % 7}" for n in range(600)]
    assert sum(bool(lost(*pair, sites=sites).parts) for pair in right) <= 10
