from unittest.mock import Mock

import pytest
import torch

from histopick._utils.files import Memo
from histopick._utils.reporting import Reporter
from histopick.datasets.layouts import read_dataset
from histopick.datasets.packing import Packer
from histopick.encoders.embedding import Embedder
from histopick.errors import UnavailableError
from histopick.methods.nuclei.training import Training
from histopick_store.blobs import Blobs
from tests.notices import notices
from tools.fixtures.miniatures import SMALL_SAMPLES, dino_checkpoint, write_images_and_masks

EVERYTHING = ["rankme", "lidar", "alpha_req", "crc"]


@pytest.fixture
def passes(monkeypatch):
    """The size of every batch of tiles that goes through an encoder."""
    counts, run = [], Embedder.run

    def counting(self, model, tiles, on_tiles):
        counts.append(len(tiles))
        return run(self, model, tiles, on_tiles)

    monkeypatch.setattr(Embedder, "run", counting)
    return counts


def test_one_job_and_one_embedding_feed_every_metric_of_a_dataset(lab, run, passes):
    assert lab.jobs("queued") == [(1, EVERYTHING), (2, EVERYTHING)]
    assert lab.call("GET", f"/runs/{run}/progress")["work_left"] == 2 * (45 + 8 * 3)
    waiting = lab.select(run)
    assert (waiting["provisional"], waiting["picks"]["all_round"]) == (True, None)

    lab.work()
    assert passes == [45, 8 * 3] * 2
    selection = lab.select(run)
    assert not selection["provisional"]
    assert {name: role for name, role in selection["columns"].items() if role != "ignored"} == {
        **dict.fromkeys(["rankme", "lidar", "alpha_req"], "rank"),
        "crc_f1": "classification",
    }
    assert min(selection["table"]["crc_f1"]) > 0.5
    assert any("also those of the crc benchmark" in warning for warning in selection["warnings"])


def test_only_what_is_new_is_queued(lab, run):
    lab.work()
    lab.set_suite(run)
    lab.upload(run, 2)
    lab.call("POST", f"/runs/{run}/reconcile")
    assert lab.jobs("queued") == []

    lab.upload(run, 3)
    assert lab.jobs("queued") == [(3, EVERYTHING)]
    (excluded,) = lab.select(run)["excluded"]
    assert excluded["reason"] == "no crc_f1, rankme, lidar, alpha_req yet"
    lab.work()
    lab.add_dataset("bach", seed=1)
    lab.set_suite(run, benchmarks={"crc": "crc", "bach": "bach"})
    assert lab.jobs("queued") == [(1, ["bach"]), (2, ["bach"]), (3, ["bach"])]


def test_scores_follow_content_and_not_names(lab, run):
    lab.work()
    lab.add_dataset("copy")
    lab.add_dataset("unlabelled", labelled=False)
    lab.set_suite(other := lab.add_run("other"), tiles="unlabelled", benchmarks={"renamed": "copy"})
    lab.upload(other, 50, dino_checkpoint(2))
    assert lab.jobs("queued") == []
    assert lab.metrics(other)["renamed_f1"] == lab.metrics(run)["crc_f1"][1:]


@pytest.mark.parametrize(
    ("change", "embeds_again"),
    [
        ({"branch": "teacher"}, True),
        ({"config": SMALL_SAMPLES | {"encoder": {"mean": [0, 0, 0]}}}, True),
        ({"config": SMALL_SAMPLES | {"rank": {"tiles": 20}}}, False),
    ],
)
def test_protocols_never_mix_and_old_scores_return(lab, run, passes, change, embeds_again):
    lab.work()
    before = lab.metrics(run)
    passes.clear()
    lab.set_suite(run, **change)
    assert lab.metrics(run)["rankme"] == [None, None]
    lab.work()
    assert set(lab.metrics(run)["rankme"]).isdisjoint([None, *before["rankme"]])
    assert bool(passes) == embeds_again
    lab.set_suite(run)
    assert (lab.metrics(run), lab.jobs("queued")) == (before, [])


def test_jobs_of_an_old_suite_are_withdrawn(lab, run):
    lab.set_suite(run, rank_metrics=["rankme"])
    assert lab.jobs("queued") == [(1, ["rankme", "crc"]), (2, ["rankme", "crc"])]


def test_pool_and_precision_are_settled_once(lab, run):
    lab.store.settings.default_pool = "gpu"
    assert lab.set_suite(run, config={"precision": "bfloat16"})["precision"] == "bfloat16"
    settled = [lab.set_suite(r) for r in (run, lab.add_run("new"))]
    assert [(r["pool"], r["precision"]) for r in settled] == [
        ("cpu", "float32"),
        ("gpu", "float16"),
    ]


def test_a_bad_checkpoint_fails_alone_and_is_left_out(lab, run):
    overflowing = dino_checkpoint(4)
    overflowing["student"]["module.backbone.norm.weight"].fill_(3e38)
    lab.upload(run, 3, {"weights": torch.zeros(1)})
    lab.upload(run, 4, overflowing)
    lab.work()
    errors = [job["error"] for job in lab.call("GET", "/jobs?state=failed")["items"]]
    assert "checkpoint0002.pth: it holds no encoder of a known kind" in errors[0]
    assert "checkpoint0003.pth: The encoder gives NaN or infinite" in errors[1]

    lab.call("POST", f"/runs/{run}/reconcile")
    selection = lab.select(run)
    assert not selection["provisional"]
    assert [(e["epoch"], e["reason"][-14:]) for e in selection["excluded"]] == [
        (3, "(job 3 failed)"),
        (4, "(job 4 failed)"),
    ]
    assert selection["picks"]["all_round"]["final_epoch"] == 2


def test_a_file_without_the_branch_or_a_head_is_recorded(lab, run):
    teacher = {k: t for k, t in dino_checkpoint(3)["teacher"].items() if "head" not in k}
    lab.upload(run, 3, {"teacher": teacher})
    lab.work()
    checkpoints = lab.call("GET", f"/runs/{run}/checkpoints")["items"]
    variants = [checkpoint["results"]["lidar"]["variant"] for checkpoint in checkpoints]
    assert variants == ["student head", "student head", "teacher class token"]
    assert "rankme" in notices(lab.select(run))["unlike_variants"]


@pytest.mark.parametrize(
    ("status", "suite", "message"),
    [
        (404, {"tiles": "etc"}, "Dataset etc does not exist"),
        (422, {"tiles": "/etc"}, "path"),
        (422, {"benchmarks": {"b": "plain"}}, "no labels"),
        (422, {"benchmarks": {"b": "lonely"}}, "'rare' has only one tile"),
        (422, {"benchmarks": {"b": {"dataset": "crc", "method": "svm"}}}, "no method 'svm'"),
        (422, {"benchmarks": {"held_out": "crc"}}, "no vote"),
        (422, {"config": {"linear": {"epoks": 3}}}, "linear.epoks"),
        (409, {"benchmarks": {"mine": "crc"}}, "mine_f1"),
    ],
)
def test_a_refused_suite_changes_nothing(lab, run, status, suite, message):
    lab.add_dataset("plain", labelled=False, counts={"a": 2})
    lab.add_dataset("lonely", counts={"common": 5, "rare": 1})
    lab.call("PUT", f"/runs/{run}/checkpoints/1", json={"metrics": {"mine_f1": 0.5}})
    before = lab.call("GET", f"/runs/{run}")
    assert message in lab.refusal(status, "PUT", f"/runs/{run}/suite", json=suite)
    assert lab.call("GET", f"/runs/{run}") == before


def test_a_dataset_in_use_is_not_deleted_or_redefined(lab, run):
    (crc,) = lab.call("GET", "/datasets")["items"]
    assert "used by run" in lab.refusal(409, "DELETE", f"/datasets/{crc['id']}")
    other = lab.add_dataset("other", seed=1)["manifest"]
    lab.refusal(409, "POST", "/datasets", json={"name": "crc", "manifest": other})
    lab.refusal(404, "GET", f"/datasets/{crc['id']}/blobs/{other['shards'][0]['digest']}")
    lab.call("DELETE", f"/runs/{run}")
    lab.call("DELETE", f"/datasets/{crc['id']}")
    assert lab.jobs("queued") == []


def test_a_trained_decoder_outlives_a_failure_to_store_its_score(lab, tmp_path, monkeypatch):
    sample = read_dataset(write_images_and_masks(tmp_path / "nuclei")).sample(None)
    manifest = Packer(lab, Memo(tmp_path / "memo"), Reporter()).pack(sample).model_dump()
    lab.call("POST", "/datasets", json={"name": "n", "manifest": manifest})
    config = {"nuclei": {"decoder": "light", "light": {"steps": 2, "width": 4}}}
    suite = lab.set_suite(
        run := lab.add_run(), tiles=None, benchmarks={"n": "n"}, config=config, mpp=[2]
    )
    assert "n states no µm/px, so it votes whatever its magnification." in suite["warnings"]
    lab.upload(run, 1)
    with monkeypatch.context() as patch:
        patch.setattr(Blobs, "put", Mock(side_effect=UnavailableError("down")))
        lab.work()
    lab.call("POST", "/jobs/1/retry")
    monkeypatch.setattr(Training, "_step", Mock(side_effect=AssertionError("trained again")))
    lab.work()
    assert None not in lab.metrics(run)["n_aji"]
    assert not list(lab.store.settings.cache.rglob("progress"))
