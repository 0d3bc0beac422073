import numpy as np

from histopick.datasets import packed
from histopick.encoders.embedding import Embedder
from histopick.schemas.datasets import Index
from histopick.slides.places import Place, places_to_csv
from histopick_registry.upkeep import catch_up
from tools.fixtures.miniatures import SMALL_SAMPLES


def held_out_epochs(lab, run):
    table = lab.metrics(run)
    return {
        e
        for e, auc in zip(table["epoch"], table["held_out_luad_auc"], strict=True)
        if auc is not None
    }


def report(lab, run, **scores):
    for epoch, score in scores.items():
        body = {"metrics": {"my_rankme": score, "my_aji": score}}
        lab.call("PUT", f"/runs/{run}/checkpoints/{epoch.removeprefix('e')}", json=body)


def test_held_out_tasks_follow_the_picks_and_have_no_vote(lab):
    lab.add_dataset("luad", seed=1, patient="donor")
    lab.set_suite(run := lab.add_run(), tiles=None, benchmarks={})
    for epoch in range(1, 5):
        lab.upload(run, epoch)
    report(lab, run, e1=0.1, e2=0.5, e3=0.2, e4=0.3)
    without = lab.select(run)

    lab.set_suite(run, tiles=None, benchmarks={}, held_out={"luad": "luad"})
    assert lab.jobs("queued") == [(2, ["held_out_luad"]), (4, ["held_out_luad"])]
    assert not lab.select(run)["provisional"]
    lab.upload(run, 5)
    assert [epoch for epoch, _ in lab.jobs("queued")] == [2, 5]
    lab.work()
    assert held_out_epochs(lab, run) == {2, 5}
    assert lab.select(run)["picks"] == without["picks"]

    report(lab, run, e1=0.9)
    lab.work()
    assert held_out_epochs(lab, run) == {1, 2, 5}


def test_they_wait_for_scores_that_are_due_and_for_a_sweep_that_is_under_way(lab, run):
    lab.add_dataset("luad", seed=1, patient="donor")
    lab.set_suite(run, held_out={"luad": "luad"})
    lab.call("PUT", f"/runs/{run}/checkpoints/2", json={"more_follow": True})
    lab.work()
    catch_up(lab.store)
    assert (held_out_epochs(lab, run), lab.select(run)["provisional"]) == (set(), True)
    lab.call("POST", f"/runs/{run}/reconcile")
    lab.work()
    assert held_out_epochs(lab, run) == {2, lab.select(run)["picks"]["all_round"]["epoch"]}
    suite = {"benchmarks": {"crc": "crc"}, "held_out": {"luad": "crc"}}
    assert "not held out" in lab.refusal(422, "PUT", f"/runs/{run}/suite", json=suite)


def test_a_comparison_keeps_protocols_apart(lab, run):
    for name, changes in (
        ("teacher", {"branch": "teacher"}),
        ("reseeded", {"config": SMALL_SAMPLES | {"seed": 1}}),
    ):
        lab.set_suite(other := lab.add_run(name), tiles=None, **changes)
        lab.upload(other, 1)
    lab.work()
    alike = lab.call("GET", "/comparison?run=1&run=2")
    assert ([column["name"] for column in alike["columns"]], alike["warnings"]) == (
        ["crc_f1"],
        ["For teacher the teacher was scored, and elsewhere the student."],
    )
    assert [row["pick"] for row in alike["rows"]] == [
        "recommended",
        "all_round",
        "classification",
        "final",
        "reference",
    ]
    score = alike["rows"][3]["scores"]["crc_f1"]
    assert score["low"] < score["value"] == lab.metrics(run)["crc_f1"][1] <= score["high"]

    mixed = lab.call("GET", "/comparison?run=1&run=3")
    assert [list(mixed["rows"][n]["scores"]) for n in (0, -1)] == [
        [c["name"]] for c in mixed["columns"]
    ]
    assert (mixed["verdict"], "cannot be compared" in mixed["warnings"].pop()) == (None, True)
    assert mixed["warnings"] == [
        "crc_f1 has a column for each protocol, since they differ in seed (0 and 1)."
    ]


def test_a_slide_is_embedded_once_for_all_splits_and_settings(lab, tmp_path, monkeypatch):
    shards = [
        lab.put(packed.shard_bytes([packed.encode(np.full((224, 224, 3), 20 * n, np.uint8))]))
        for n in range(10)
    ]
    picture = lab.put(packed.encode(np.zeros((8, 8, 3), np.uint8)))
    blobs = {"thumbnail": picture, "coordinates": lab.put(places_to_csv([Place(0, 0, 4, 1)]))}
    manifest = {
        "kind": "slides",
        "shards": [{"digest": digest, "count": 1, "codec": "jpeg"} for digest in shards],
        "slides": [{"name": str(n), "tiles": 1, "scale": 1, **blobs} for n in range(10)],
        "index": lab.put(Index(paths=[""] * 10, labels=list("aaaaabbbbb")).to_bytes()),
    }
    lab.refusal(
        422,
        "POST",
        "/datasets",
        json={"name": "s", "manifest": manifest | {"slides": manifest["slides"][1:]}},
    )
    lab.call("POST", "/datasets", json={"name": "s", "manifest": manifest})
    lab.upload(run := lab.add_run(), 1)
    passes, embed = [], Embedder.run
    monkeypatch.setattr(Embedder, "run", lambda *arguments: passes.append(1) or embed(*arguments))
    for epochs in (1, 2):
        config = {"slide": {"epochs": epochs, "weight_decays": [0]}}
        lab.set_suite(run, tiles=None, benchmarks={"s": "s"}, config=config)
        assert lab.select(run)["provisional"]
        lab.work()
        assert lab.select(run, allow_empty=True)["columns"]["s_auc"] == "classification"
    assert (len(passes), len(lab.jobs("done"))) == (10, 22)
