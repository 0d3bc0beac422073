"""Budgets, aliases, advice and pruning."""

import threading
import time

import numpy as np
import pytest

from histopick_registry import upkeep
from histopick_registry.upkeep import catch_up
from histopick_store import job_queue
from histopick_store.gc import collect
from histopick_store.models import Checkpoint, Job
from tests.api.test_blobs import age_blobs


@pytest.fixture
def peaked(lab):
    """Twenty epochs with weights and reported scores, which peak at the eighth."""
    run, epochs = lab.add_run("peaked"), list(range(1, 21))
    for epoch in epochs:
        body = {"weights": lab.put(b"weights %02d" % epoch), "more_follow": True}
        lab.call("PUT", f"/runs/{run}/checkpoints/{epoch}", json=body)
    lab.call("POST", f"/runs/{run}/reconcile")
    f1 = 0.9 - (np.array(epochs) - 8) ** 2 / 1000 + np.random.default_rng(0).normal(0, 1e-4, 20)
    lab.call(
        "POST",
        f"/runs/{run}/metrics",
        json={"epochs": epochs, "columns": {"rankme": [1] * 20, "f1": f1.tolist()}},
    )
    return run


def test_a_budget_limits_the_benchmarks_and_not_the_rank_metrics(lab):
    lab.add_dataset("crc", counts={"a": 6, "b": 6})
    lab.set_suite(run := lab.add_run(), budget=6, rank_metrics=["rankme"])
    for epoch in range(1, 10):
        lab.upload(run, epoch)
    lab.work()
    selection = lab.select(run)
    measured = [
        e
        for e, f1 in zip(range(1, 10), selection["table"]["crc_f1"], strict=True)
        if f1 is not None
    ]
    assert (len(measured), selection["provisional"]) == (6, False)
    assert None not in selection["table"]["rankme"]
    assert selection["picks"]["all_round"]["epoch"] in measured
    assert {e["reason"] for e in selection["excluded"]} == {"no crc_f1 (outside the budget)"}
    assert "paired bootstrap" in selection["notes"][0]
    lab.set_suite(run, rank_metrics=["rankme"])
    assert len(lab.jobs("queued")) == 3


def test_the_last_is_scored_first_and_rank_metrics_after_the_benchmarks(lab):
    lab.add_dataset("crc", counts={"a": 6, "b": 6})
    run = lab.add_run()
    for epoch in range(1, 6):
        lab.upload(run, epoch)
    lab.set_suite(run, rank_metrics=["lidar"], config={})
    order = []
    for _ in range(10):
        with lab.store.transaction() as db:
            job = db.get(Job, job_queue.claim(db, lab.store.settings, ["cpu"]).job_id)
            order.append((job.checkpoint.epoch, *job.spec["protocols"]))
    assert order == [(epoch, name) for name in ("crc", "lidar") for epoch in (5, 1, 2, 3, 4)]


def test_while_scores_are_due_aliases_stay_and_nothing_is_stopped_or_pruned(lab, peaked):
    path = f"/runs/{peaked}"
    summary = lab.call("GET", path)
    assert (summary["picks"], summary["advice"]["stop"]) == (
        {"all_round": 8, "classification": 8},
        True,
    )

    lab.call("PUT", f"{path}/checkpoints/3", json={"metrics": {"f1": 1}, "more_follow": True})
    selection = lab.select(peaked)
    assert (selection["picks"]["all_round"]["epoch"], selection["advice"]["stop"]) == (3, False)
    assert lab.call("GET", f"{path}/aliases/all_round")["epoch"] == 8
    assert not lab.call("GET", path)["advice"]["stop"]
    assert "still due" in lab.refusal(409, "POST", f"{path}/prune", json={"epochs": [1]})

    lab.call("POST", f"{path}/reconcile")
    lab.call("PUT", f"{path}/checkpoints/21", json={"metrics": {"f1": 1.5, "rankme": 1}})
    catch_up(lab.store)
    history = lab.call("GET", f"{path}/aliases")["items"]
    assert [alias["epoch"] for alias in history if alias["name"] == "all_round"] == [8, 3, 21]
    lab.refusal(404, "GET", f"{path}/aliases/segmentation")


def test_pruning_frees_only_what_nothing_needs_and_keeps_every_score(lab, peaked):
    path, before = f"/runs/{peaked}", lab.metrics(peaked)
    lab.call(
        "PUT",
        f"/runs/{lab.add_run('other')}/checkpoints/1",
        json={"weights": lab.put(b"weights 02")},
    )
    plan = lab.call("GET", f"{path}/prune")
    assert plan["kept"] == {"8": "is the recommended pick", "20": "is the last"}
    assert plan["bytes"] == 17 * len(b"weights 01")
    assert "epoch 8 is the" in lab.refusal(409, "POST", f"{path}/prune", json={"epochs": [1, 8]})

    lab.call("POST", f"{path}/prune", json={"epochs": plan["epochs"]})
    stored = [
        c["epoch"] for c in lab.call("GET", f"{path}/checkpoints")["items"] if lab.has(c["weights"])
    ]
    assert (stored, lab.metrics(peaked)) == ([2, 8, 20], before)
    assert "pruned" in lab.refusal(404, "GET", f"{path}/checkpoints/1/weights")
    lab.call("PUT", f"{path}/checkpoints/1/weights", content=b"weights 01")
    assert lab.call("GET", f"{path}/checkpoints/1/weights").content == b"weights 01"


def test_computed_scores_outlive_pruned_weights(lab, run):
    lab.work()
    before = lab.metrics(run)
    with lab.store.transaction() as db:
        db.get(Checkpoint, 1).pruned = True
    age_blobs(lab.store)
    assert collect(lab.store, 3600).blobs == 1
    collect(lab.store, -5)
    assert lab.metrics(run) == before
    lab.set_suite(run, branch="teacher")
    assert [epoch for epoch, _ in lab.jobs("queued")] == [2]


def test_a_request_gets_its_turn_while_many_runs_are_caught_up_with(lab, monkeypatch):
    runs, done, begun = [lab.add_run(f"run {n}") for n in range(20)], [], threading.Event()

    def slowly(db, run):
        begun.set()
        time.sleep(0.15)
        done.append(run.id)

    monkeypatch.setattr(upkeep, "reconcile_wholly", slowly)
    (thread := threading.Thread(target=upkeep.reconcile_due, args=[lab.store, runs])).start()
    begun.wait()
    lab.add_run("meanwhile")
    waited_for = len(done)
    thread.join()
    assert waited_for < len(done) == 20
