from histopick_store.gc import collect
from tests.api.test_blobs import age_blobs
from tools.fixtures.miniatures import TINY_TRAINING

TRAINING = {"tiles": "crc", "settings": TINY_TRAINING, "queue": False}


def test_only_one_trainer_writes_and_only_its_last_state_is_kept(lab):
    lab.add_dataset("crc")
    lab.call("PUT", path := f"/runs/{lab.add_run()}/training", json=TRAINING)
    first, second, rival = (lab.put(content) for content in (b"1", b"2", b"rival"))
    for previous, state in [(None, first), (first, second), (first, second)]:
        lab.call("PUT", f"{path}/state", json={"previous": previous, "state": state, "step": 1})
    late = {"previous": first, "state": rival, "step": 1}
    assert "Another process" in lab.refusal(409, "PUT", f"{path}/state", json=late)
    assert collect(lab.store, 3600) == (1, len(b"1"))
    age_blobs(lab.store)
    collect(lab.store, 3600)
    assert lab.call("GET", f"{path}/state").content == b"2"


def test_a_run_takes_one_trainer(lab, run):
    assert "another trainer's" in lab.refusal(409, "PUT", f"/runs/{run}/training", json=TRAINING)
    path = f"/runs/{lab.add_run('new')}/training"
    jobs = {lab.call("PUT", path, json=TRAINING | {"queue": True})["job"] for _ in range(2)}
    assert f"Job {jobs.pop()} is training" in lab.refusal(409, "PUT", path, json=TRAINING)
    assert not jobs


def test_a_server_opens_no_path_and_keeps_a_slide_until_it_is_tiled(lab):
    body = {"slide": {"name": "a", "path": str(lab.folder)}, "settings": {"mpp": [1]}}
    lab.refusal(403, "POST", "/tilings", json=body)
    for name in ("../a", "/a"):
        body["slide"] = {"name": "a", "files": {name: lab.put(b"slide")}}
        lab.refusal(422, "POST", "/tilings", json=body)
    body["slide"]["files"] = {"a": lab.put(b"slide")}
    lab.call("POST", "/tilings", (202,), json=body)
    age_blobs(lab.store)
    assert collect(lab.store, 0).blobs == 0
    lab.work()
    assert "a is corrupt" in lab.call("GET", "/jobs/1")["error"]
    assert collect(lab.store, -5).blobs == 1
