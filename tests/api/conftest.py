import hashlib
import io
from functools import partial

import pytest
import torch
from fastapi.testclient import TestClient

from histopick._utils.files import Memo
from histopick._utils.reporting import Reporter
from histopick.datasets.layouts import read_dataset
from histopick.datasets.packing import Packer
from histopick_local import create_app
from histopick_store import access, job_queue
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from histopick_worker import child
from histopick_worker.attempt import Attempt
from histopick_worker.supervisor import end_attempt
from tools.fixtures.miniatures import SMALL_SAMPLES, dino_checkpoint, write_class_folders


class Lab:
    """The API over a real store. Jobs run only when a test says so, and in its process."""

    def __init__(self, store, http, folder):
        self.store, self.http, self.folder = store, http, folder

    def call(self, method, path, expect=(200, 201, 204), **options):
        response = self.http.request(method, f"/v1{path}", **options)
        assert response.status_code in expect, response.text
        is_json = response.content and "json" in response.headers["content-type"]
        return response.json() if is_json else response

    def refusal(self, status, method, path, **options):
        response = self.http.request(method, f"/v1{path}", **options)
        assert response.status_code == response.json()["status"] == status, response.text
        assert response.headers["content-type"] == "application/problem+json"
        return response.json()["detail"]

    def has(self, digest):
        return self.http.head(f"/v1/uploads/{digest}").is_success

    def put(self, content):
        digest = hashlib.sha256(content).hexdigest()
        self.call("PUT", f"/uploads/{digest}", content=content)
        return digest

    def add_run(self, name="run"):
        return self.call("POST", "/runs", json={"name": name})["id"]

    def add_dataset(self, name, labelled=True, **options):
        folder = write_class_folders(self.folder / name, **options)
        sample = read_dataset(folder, labelled=labelled).sample(None)
        manifest = Packer(self, Memo(self.folder / "memo"), Reporter()).pack(sample)
        return self.call(
            "POST", "/datasets", json={"name": name, "manifest": manifest.model_dump()}
        )

    def set_suite(self, run, **changes):
        suite = {"tiles": "crc", "benchmarks": {"crc": "crc"}, "config": SMALL_SAMPLES}
        return self.call("PUT", f"/runs/{run}/suite", json=suite | changes)

    def upload(self, run, epoch, checkpoint=None, expect=(200,), **params):
        torch.save(checkpoint or dino_checkpoint(epoch), file := io.BytesIO())
        params.setdefault("file", f"ckpt/checkpoint{epoch - 1:04}.pth")
        path = f"/runs/{run}/checkpoints/{epoch}/weights"
        return self.call("PUT", path, expect, content=file.getvalue(), params=params)

    def jobs(self, state):
        jobs = self.call("GET", "/jobs", params={"state": state})["items"]
        return [
            (job["epoch"], job["evaluations"])
            for job in sorted(jobs, key=lambda j: j["epoch"] or 0)
        ]

    def metrics(self, run):
        return self.call("GET", f"/runs/{run}/metrics")

    def select(self, run, **options):
        return self.call("POST", "/selections", json={"run": run, **options})

    def claim(self):
        with self.store.transaction() as db:
            return job_queue.claim(db, self.store.settings, ["cpu"])

    def work(self):
        while claim := self.claim():
            reply = child.run(Attempt(self.store, claim))
            assert reply.traceback is None, reply.traceback
            with self.store.transaction() as db:
                end_attempt(
                    db, self.store.settings, claim, reply.model_copy(update={"retryable": False})
                )


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, home, monkeypatch):
    """SQLite with a folder, and PostgreSQL with MinIO."""
    if request.param == "postgresql":
        for name, value in request.getfixturevalue("servers").new_platform().items():
            monkeypatch.setenv(name, value)
    store = Store(StoreSettings())
    store.migrate()
    yield store
    store.engine.dispose()


@pytest.fixture
def sign_in(store, tmp_path):
    """Gives a `Lab` that holds a new token of a team."""
    app = create_app(store, partial(access.authenticate, store))

    def sign_in(team, role):
        with store.transaction() as db:
            _, secret = access.issue(db, access.team_named(db, team), role, role)
        return Lab(
            store, TestClient(app, headers={"Authorization": f"Bearer {secret}"}), tmp_path / team
        )

    return sign_in


@pytest.fixture
def lab(sign_in):
    return sign_in("lung", "admin")


@pytest.fixture
def run(lab):
    """A run with a suite, and with epochs 1 and 2 queued."""
    lab.add_dataset("crc")
    lab.set_suite(run := lab.add_run())
    for epoch in (1, 2):
        lab.upload(run, epoch)
    return run
