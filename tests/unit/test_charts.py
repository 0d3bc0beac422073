import numpy as np

import histopick
from histopick.render.charts.figures import selection_figures
from histopick.render.charts.rendering import rendered

EPOCHS = np.arange(40)
TRUTH = 0.8 - 0.3 * (EPOCHS / 40 - 0.5) ** 2
NOISY = TRUTH + np.random.default_rng(0).normal(0, 0.01, 40)
TABLE = {"epoch": EPOCHS, "a_f1": NOISY, "rankme": EPOCHS}


def test_among_too_many_metrics_every_role_is_drawn():
    many = {f"b{n}_f1": NOISY for n in range(27)}
    figures = selection_figures(
        histopick.select(many | TABLE | {"z_aji": NOISY, "train/loss": NOISY})
    )
    assert set(figures) == {"loss", "metrics", "grid"}
    assert all(name in rendered(figures["metrics"], "svg") for name in (b">rankme<", b">z_aji<"))


def test_a_smoothed_selection_draws_its_curves_through_the_measurements():
    spec = selection_figures(histopick.select(TABLE, smooth=True), raw=True)["metrics"]
    points, curve = (each["data"]["values"][0]["value"] for each in spec["concat"][0]["layer"][:2])
    assert b"All-round, Classification<" in rendered(spec, "svg")
    assert points == NOISY.tolist()
    assert abs(curve - TRUTH).mean() < abs(points - TRUTH).mean() * 0.6


def test_held_out_scores_of_other_epochs_make_no_blank_chart():
    table = TABLE | {"held_out_a_auc": [0.5] + [None] * 39}
    assert "held_out" not in selection_figures(histopick.select(table))


def test_a_held_out_scores_error_is_its_band_and_no_score():
    held_out = {"held_out_b_auc": NOISY, "held_out_b_auc_stderr": np.full(40, 0.25)}
    selection = histopick.select(TABLE | held_out)
    assert selection.held_out() == ["held_out_b_auc"]
    assert selection.stderr["held_out_b_auc"] == [0.25] * 40
    assert b"stderr" not in rendered(selection.plot().spec, "svg")


def test_a_constant_score_keeps_its_digits():
    figures = selection_figures(histopick.select(TABLE | {"held_out_a_auc": [0.755] * 40}))
    assert b">0.755<" in rendered(figures["held_out"], "svg")
