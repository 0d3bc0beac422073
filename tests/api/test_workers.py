"""A GPU's worker on a real store, with a stand-in for the process that computes."""

import queue
import threading
from datetime import timedelta

import pytest
from sqlalchemy import select, update

from histopick._utils.devices import Device
from histopick.encoders.weights import EncoderWeights
from histopick.errors import DeviceError
from histopick_store.database import now
from histopick_store.models import Job
from histopick_worker import child, evaluate, supervisor, worker
from histopick_worker.attempt import Attempt
from histopick_worker.supervisor import Reply
from tests.processes import until
from tools.fixtures.miniatures import SMALL_SAMPLES


class Children:
    """Each waits for the reply that the test gives to its job."""

    def __init__(self):
        self.replies, self.alive = {}, 0

    def __call__(self, *arguments):
        self.alive += 1
        return _Child(self)


class _Child:
    alive = True

    def __init__(self, all_of_them):
        self._all = all_of_them

    def start(self, claim):
        self._replies = self._all.replies[claim.job_id] = queue.SimpleQueue()

    def reply(self, timeout):
        try:
            return self._replies.get(timeout=timeout)
        except queue.Empty:
            return None

    def kill(self):
        self._all.alive -= 1


@pytest.fixture
def gpu(store, lab, run, monkeypatch):
    """A worker, its children, and a way to change the two queued jobs."""
    monkeypatch.setattr(supervisor, "ChildProcess", children := Children())
    monkeypatch.setattr(worker, "LOOK_EVERY_SECONDS", 0.01)
    lab.set_suite(run, config=SMALL_SAMPLES | {"pool": "gpu"})

    def change(**values):
        with store.transaction() as db:
            db.execute(update(Job).values(**values))

    with store.transaction() as db:
        long_ago = now(db) - timedelta(minutes=1)
    change(created_at=long_ago)
    own = worker.Worker(store, "test", Device("gpu0", "0"), ["gpu"], stopping := threading.Event())
    yield own, children, change
    stopping.set()
    own.close()


def states(store):
    with store.transaction() as db:
        return [*db.execute(select(Job.state, Job.lost_attempts).order_by(Job.id))]


def test_the_second_job_starts_near_the_firsts_end_and_memory_goes_back(store, gpu, monkeypatch):
    own, children, change = gpu
    change(work=10 * worker.NEAR_THE_END)
    (draining := threading.Thread(target=own.drain, daemon=True)).start()
    until(lambda: children.replies)
    draining.join(0.2)
    assert len(children.replies) == 1
    change(progress=0.95)
    until(lambda: len(children.replies) == 2)
    monkeypatch.setattr(supervisor, "reconcile_after", lambda db, job: None)
    for replies in children.replies.values():
        replies.put(Reply())
    draining.join(60)
    assert (states(store), children.alive) == ([("done", 0)] * 2, 2)
    monkeypatch.setattr(worker, "GPU_IDLE_SECONDS", 0)
    own.drain()
    assert children.alive == 0


@pytest.mark.parametrize(
    ("reply", "is_broken", "state"),
    [
        (Reply(error="full", retryable=True, is_out_of_memory=True), False, ("queued", 1)),
        (Reply(error="ECC", traceback="..."), True, ("queued", 0)),
        (Reply(error="died", retryable=True, has_crashed=True), True, ("queued", 0)),
    ],
)
def test_a_full_or_broken_gpu_fails_no_job(store, gpu, monkeypatch, reply, is_broken, state):
    own, children, change = gpu
    change(work=10 * worker.NEAR_THE_END)

    def probed(gpu):
        raise DeviceError("broken")

    monkeypatch.setattr(supervisor, "probed", probed)
    threading.Thread(
        target=lambda: next(iter(until(lambda: children.replies).values())).put(reply)
    ).start()
    if is_broken:
        with pytest.raises(DeviceError):
            own.drain()
    else:
        own.drain()
    assert states(store) == [state, ("queued", 0)]


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_every_way_of_running_out_of_memory_is_tried_again(store, lab, run, monkeypatch, words):
    def fail(pool):
        raise RuntimeError(words)

    monkeypatch.setattr(evaluate, "worker_device", fail)
    reply = child.run(Attempt(store, lab.claim()))
    assert (reply.retryable, reply.is_out_of_memory, reply.traceback) == (True, True, None)


def test_a_model_is_loaded_once_for_a_checkpoints_jobs(store, lab, monkeypatch):
    for seed, name in enumerate("ab"):
        lab.add_dataset(name, seed=seed)
    lab.set_suite(run := lab.add_run(), tiles=None, benchmarks={"a": "a", "b": "b"})
    built, build, warm = [], EncoderWeights.encoder, {}
    monkeypatch.setattr(EncoderWeights, "encoder", lambda *a: built.append(1) or build(*a))
    for epoch in (1, 2):
        lab.upload(run, epoch)
    while claim := lab.claim():
        assert child.run(Attempt(store, claim, warm=warm)).error is None
    assert len(built) == 2
    scores = [lab.call("GET", f"/runs/{run}/checkpoints/{e}")["results"]["b"] for e in (1, 2)]
    assert scores[0]["scores"] != scores[1]["scores"]


@pytest.mark.parametrize("claim", [{"in_place": True}, {}])
def test_a_server_opens_no_path_that_a_request_names(lab, claim):
    location = {"path": "/data/a.pth", "state": "0" * 64, "host": "node" if claim else None}
    update = {"weights": "1" * 64, "location": location} | claim
    path = f"/runs/{lab.add_run()}/checkpoints/1"
    assert "opens no paths" in lab.refusal(403, "PUT", path, json=update)
