"""Every route of the OpenAPI schema, as each kind of caller."""

import re

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import select

from histopick_store.models import Base, Job, Token
from tools.fixtures.miniatures import TINY_TRAINING, report_card

OPEN = {"/healthz", "/readyz", "/metrics", "/docs"}
# These take no id, so they act within the caller's own team.
UNADDRESSED = re.compile(r"/v1/(\w+|uploads/.*)")


@pytest.fixture
def requests(lab, run):
    """A request for each closed route that its owner could really make, in an order that works."""
    lab.work()
    lab.upload(run, 3)
    lab.call("POST", "/jobs/3/cancel")  # so that nothing is due
    selection, (dataset,) = lab.select(run), lab.call("GET", "/datasets")["items"]
    spare = lab.call("POST", "/tokens", json={"role": "reader", "name": "secret colleague"})
    index = dataset["manifest"]["index"]
    values = {"run_id": run, "epoch": 1, "dataset_id": dataset["id"], "digest": index, "job_id": 3}
    values |= {"evaluation": "crc", "name": "samples.npz", "selection_id": selection["id"]}
    values |= {"token_id": spare["id"], "pick": "all_round"}
    blob = lab.call("GET", f"/datasets/{dataset['id']}/blobs/{index}")
    lab.call("POST", "/datasets", json={"name": "pre", "manifest": dataset["manifest"]})
    training = {"tiles": "pre", "settings": TINY_TRAINING, "queue": False}
    state = {"previous": None, "state": index, "step": 1}
    lab.call("PUT", f"/runs/{(trained := lab.add_run('trained'))}/training", json=training)
    lab.call("PUT", f"/runs/{trained}/training/state", json=state)
    values["miso_id"] = lab.call("POST", "/miso", (202,), json={"scenario": "FM"})["id"]
    with lab.store.transaction() as db:
        db.get(Job, values["miso_id"]).result = report_card().model_dump(mode="json")
        db.get(Job, 3).artifacts = {"samples.npz": index}
    tiling = {"slide": {"name": "a", "files": {"a": index}}, "settings": {"mpp": [1]}}
    slide = lab.call("POST", "/tilings", (202,), json=tiling)["id"]
    values["action"] = "retry"
    bodies = {
        "promise_dataset": {"json": {"name": "later", "jobs": [slide], "held_out": []}},
        "start_training": {"json": training},
        "record_training_state": {"json": state},
        "prune_run": {"json": {"epochs": []}},
        "submit_miso": {"json": {"scenario": "EVP"}},
        "submit_tiling": {"json": tiling},
        "create_run": {"json": {"name": "new"}},
        "share_run": {"json": {"visibility": "team"}},
        "share_dataset": {"json": {"visibility": "team"}},
        "set_suite": {"json": lab.call("GET", f"/runs/{run}")["suite"]},
        "rewind_run": {"json": {"to": 9}},
        "record_checkpoint": {"json": {"loss": 1}},
        "upload_weights": {
            "content": lab.call("GET", f"/runs/{run}/checkpoints/1/weights").content
        },
        "import_metrics": {"json": {"epochs": [1], "columns": {"mine": [1]}}},
        "import_run": {"json": {"run": "imported", "epochs": [1], "columns": {"mine": [1]}}},
        "create_dataset": {"json": {"name": "new", "manifest": dataset["manifest"]}},
        "upload": {"content": blob.content},
        "join_parts": {"json": {"parts": [index]}},
        "create_selection": {"json": {"run": run}},
        "create_token": {"json": {"role": "admin"}},
    }
    runs = {"training": trained, "by-step": lab.add_run("stepwise"), "{action}": trained}
    queries = {
        "get_comparison": {"run": run},
        "get_losses": {"since": 1, "until": 2, "column": "crc_f1"},
    }
    found = {}
    for path, operations in lab.http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            name = operation["operationId"]
            assert ("requestBody" in operation) == (name in bodies), name
            own = next((number for word, number in runs.items() if word in path), run)
            found[name] = {
                "method": method.upper(),
                "url": path.format(**values | {"run_id": own}),
                **bodies.get(name, {}),
                **({"params": queries[name]} if name in queries else {}),
            }
    return dict(sorted(found.items(), key=lambda item: item[1]["method"] == "DELETE"))


def everything(store):
    with store.transaction() as db:
        return {
            t.name: sorted(map(repr, db.execute(select(t)))) for t in Base.metadata.sorted_tables
        }


def test_the_owner_can_make_every_request_and_each_change_is_recorded(lab, requests):
    unrecorded = set()
    for name, request in requests.items():
        events = len(lab.call("GET", "/events")["items"])
        response = lab.http.request(**request)
        assert response.is_success, (name, response.text)
        if request["method"] != "GET" and len(lab.call("GET", "/events")["items"]) == events:
            unrecorded.add(name)
    assert unrecorded == {
        "check_upload",
        "upload",
        "join_parts",
        "reconcile_run",
        "create_selection",
    }
    first = lab.call("GET", "/events")["items"][0]
    assert (first["actor"], first["change"]) == ("token 1 (admin)", "added dataset crc")


def test_no_token_a_wrong_one_and_a_revoked_one_get_401(lab, requests):
    revoked = lab.call("POST", "/tokens", json={"role": "admin"})
    lab.call("DELETE", f"/tokens/{revoked['id']}")
    with lab.store.transaction() as db:
        stored = db.get(Token, 1).hash
    assert revoked["token"] not in str(everything(lab.store)) + str(lab.call("GET", "/tokens"))
    stranger = TestClient(lab.http.app)
    for secret in (None, "hp_guess", revoked["token"], stored):
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        assert {stranger.request(**r, headers=headers).status_code for r in requests.values()} == {
            401
        }
    assert all(stranger.get(path).is_success for path in OPEN)


def test_a_reader_cannot_write_and_a_writer_cannot_touch_tokens(lab, sign_in, requests):
    reader, writer = sign_in("lung", "reader"), sign_in("lung", "writer")
    before = everything(lab.store)
    for name, request in requests.items():
        reads = request["method"] == "GET" or name == "create_selection"
        status = reader.http.request(**request).status_code
        assert status in ((200, 201) if reads and "token" not in name else (403,)), name
        if "token" in name:
            assert writer.http.request(**request).status_code == 403
    assert everything(lab.store) == before


def test_another_team_learns_nothing(lab, sign_in, requests):
    """It gets the same answers as it does once there is nothing to find."""
    other = sign_in("colon", "admin")
    own_business = {"create_run", "import_run", "create_token", "upload", "submit_miso"}

    def answers():
        responses = {
            n: other.http.request(**r) for n, r in requests.items() if n not in own_business
        }
        return {name: (response.status_code, response.text) for name, response in responses.items()}

    before, seen = everything(lab.store), answers()
    assert everything(lab.store) == before
    for name, (status, _) in seen.items():
        assert status == 404 or UNADDRESSED.fullmatch(requests[name]["url"]), name
    with lab.store.transaction() as db:
        db.execute(Base.metadata.tables["runs"].delete())
        for table in reversed(Base.metadata.sorted_tables):
            if "team_id" in table.columns:
                db.execute(table.delete().where(table.c.team_id == 1))
    assert answers() == seen


def test_a_lab_wide_run_is_read_only_and_keeps_its_datasets_restriction(
    lab, run, sign_in, requests
):
    other = sign_in("colon", "admin")
    lab.call("PATCH", f"/runs/{run}", json={"visibility": "lab"})
    before = everything(lab.store)
    for name, request in requests.items():
        if request["url"].startswith(f"/v1/runs/{run}"):
            expected = (
                404 if name == "download_artifact" else 200 if request["method"] == "GET" else 403
            )
            assert other.http.request(**request).status_code == expected, name
    assert other.select(run)["picks"]["all_round"]
    assert everything(lab.store) == before
    lab.call("PATCH", "/datasets/1", json={"visibility": "lab"})
    assert other.http.request(**requests["download_artifact"]).is_success


def test_a_lab_wide_dataset_serves_another_team(lab, sign_in):
    other, dataset = sign_in("colon", "writer"), f"/datasets/{lab.add_dataset('crc')['id']}"
    run = other.add_run("confidential")
    other.refusal(404, "PUT", f"/runs/{run}/suite", json={"tiles": "crc"})
    lab.call("PATCH", dataset, json={"visibility": "lab"})
    other.set_suite(run)
    other.upload(run, 1)
    other.work()
    assert other.metrics(run)["crc_f1"][0] > 0.5
    other.add_dataset("crc", seed=5)
    again = other.set_suite(run, **other.call("GET", f"/runs/{run}")["suite"])
    assert (again["suite"]["tiles"], other.jobs("queued")) == ("lung/crc", [])
    other.refusal(403, "DELETE", dataset)
    assert "confidential" not in lab.refusal(409, "DELETE", dataset)
    lab.refusal(409, "PATCH", dataset, json={"visibility": "team"})
