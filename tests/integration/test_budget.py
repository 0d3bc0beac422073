"""The order of the work, `--budget auto`, and that no tile is embedded twice."""

import shutil

import numpy as np
import pytest

import histopick
from histopick.client import run as runs
from histopick.datasets import packing
from histopick.encoders.embedding import Embedder
from histopick.evaluation import planning
from histopick.workflows import watching
from tests.notices import notices
from tools.fixtures.miniatures import saved, timm_vit


@pytest.fixture
def features(tmp_path):
    """Write runs of features, whose classes lie so far apart at each epoch."""
    from tests.integration.test_cohorts import tile

    paths = [f"{'ab'[n % 2]}/{n}.png" for n in range(400)]
    for n, path in enumerate(paths):
        tile(tmp_path / "data" / path, n, 0)
    noise = np.random.default_rng(0).normal(size=(400, 4))

    def write(name, distances):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        for epoch, distance in enumerate(distances, start=1):
            own = noise + np.outer(np.arange(400) % 2, [distance, 0, 0, epoch / 1e6])
            np.savez(tmp_path / name / f"epoch{epoch}.npz", features=own, paths=paths)
        return tmp_path / name

    return write


def evaluate(client, tmp_path, folder, **options):
    benchmarks = {"c:logistic": tmp_path / "data"}
    return histopick.evaluate(folder, tmp_path.name, None, benchmarks, client=client, **options)


def test_auto_screens_candidates_and_ends_with_its_share(client, features, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "LEAST_SAMPLE", 100)
    monkeypatch.setattr(packing, "SHARD_TILES", 100)
    folder = features("run", [0] * 12 + [5 - abs(epoch - 22) / 9 for epoch in range(13, 41)])
    found = evaluate(client, tmp_path, folder, budget="auto")
    whole, sample = (np.array(found.table[n], float) for n in ("c_auc", "extra_c_sample_auc"))
    assert (np.isnan(whole[0]), np.isnan(sample[0]), found.provisional) == (True, False, False)
    counts = np.isfinite(whole).sum(), np.isfinite(sample).sum()
    assert (found.work.measured, found.work.checkpoints, counts[1] < 20) == (counts[0], 40, True)
    assert found.work.share == pytest.approx((counts[0] + (counts[1] - counts[0]) / 4) / 40)
    jobs = client.api.jobs(run := client.run(tmp_path.name).id)
    assert (evaluate(client, tmp_path, folder).table, client.api.jobs(run)) == (found.table, jobs)


def test_checkpoints_that_have_one_benchmark_can_get_another(client, features, tmp_path):
    folder, data = (
        features("run", [4 - abs(epoch - 3) / 3 for epoch in range(1, 12)]),
        tmp_path / "data",
    )
    options = {"client": client, "config": {"repeats": 1}}
    histopick.evaluate([*folder.glob("epoch?.npz")], "some", None, {"a:logistic": data}, **options)
    both = {"a:logistic": data, "b:few_shot": data}
    found = histopick.evaluate(folder, "both", None, both, budget="auto", **options)
    assert (found.work.measured >= 9, found.recommended.epoch <= 5) == (True, True)
    assert histopick.evaluate(folder, "both", dry_run=True, client=client).jobs == []


def test_a_sweeps_hopeless_run_gets_only_its_first_spread(client, features, tmp_path):
    features("sweep/bad", [0.3] * 20), features("sweep/good", [4] * 20)
    found = evaluate(client, tmp_path, tmp_path / "sweep", budget="auto")
    counts = [sum(v is not None for v in each.table["c_auc"]) for each in found.runs]
    assert (found.run.endswith("good"), counts[0] >= 9, counts[1]) == (True, True, 5)
    assert "bad" in notices(found)["dropped_runs"]


def test_auto_leaves_out_the_papers_picks_until_all_is_scored(cli, tiles, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.05)
    for epoch in range(1, 7):
        saved(tmp_path, timm_vit(400 + epoch).state_dict(), f"run/epoch{epoch}.pt")
    (config := tmp_path / "c.toml").write_text("repeats = 1\n[lidar]\ntiles = 4\nviews = 2")
    command = ["evaluate", tmp_path / "run", f"--benchmark=c={tiles}", f"--tiles={tiles}"]
    assert "auto, or a number" in cli(*command, "--budget=fast", status=2).err
    out = cli(
        *command, "--run=auto", "--config", config, "--budget=auto", "--watch", "--idle=0"
    ).out
    assert out.strip().splitlines()[-1].startswith("Measured ")
    found = cli("select", "auto", "--json").json
    assert ({*found["table"]["lidar"]}, {*found["picks"].values()}) == ({None}, {None})
    assert found["table"]["rankme"][-1] > 0
    assert "--budget 0" in notices(found)["no_picks"]
    assert cli(*command[:2], "--run=auto", "--budget=0", "--json").json["picks"]["all_round"]


def test_ctrl_c_prints_the_answer_so_far(cli, features, tmp_path, monkeypatch):
    follow = runs.News.follow

    def interrupt(news, state):
        follow(news, state)
        if news._said:
            raise KeyboardInterrupt

    monkeypatch.setattr(runs, "NEWS_SHARE", 1)
    monkeypatch.setattr(runs.News, "follow", interrupt)
    folder = features("run", np.linspace(1, 2, 60))
    said = cli("evaluate", folder, f"--benchmark=c={tmp_path / 'data'}", "--json", status=130)
    assert (said.json["provisional"], said.json["recommended"]["final_epoch"]) == (True, 60)
    assert ("So far" in said.err, "same command" in said.err) == (True, True)
    cli("run", "delete", said.json["run"])


def test_tiles_that_datasets_share_are_embedded_once(tiles, tmp_path, monkeypatch):
    (
        shutil.copytree(tiles / "fat", tmp_path / "some/x"),
        shutil.copytree(tiles / "stroma", tmp_path / "some/y"),
    )
    alone = histopick.measure(timm_vit(), benchmarks={"some": tmp_path / "some"})
    counts, run = [], Embedder.run
    monkeypatch.setattr(Embedder, "run", lambda *a: counts.append(len(a[2])) or run(*a))
    both = histopick.measure(timm_vit(), benchmarks={"all": tiles, "some": tmp_path / "some"})
    assert (sum(counts), both["some_f1"]) == (len([*tiles.glob("*/*")]), alone["some_f1"])
