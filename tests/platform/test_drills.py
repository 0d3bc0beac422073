"""Each drill breaks something in mid-sweep, and ends with every score present exactly once."""

import itertools
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redis
import torch

from histopick.client import connection
from histopick_store.broker import WAKE_TASK, celery_app, queue_of
from histopick_store.settings import StoreSettings
from tests.processes import children, finish, start, until
from tools.fixtures.miniatures import (
    TINY_TRAINING,
    dino_checkpoint,
    tissue_on_glass,
    write_slide,
    write_toml,
)

SEEDS = itertools.count(100)  # new weights each time, or the scores would be known already


@pytest.fixture(scope="module")
def workers(platform):
    """Holds the warm worker that most drills share."""
    return []


@pytest.fixture
def worker(platform, workers):
    if not workers:
        workers.append(platform.start_worker())
    return workers[0]


@pytest.fixture
def no_worker(workers):
    while workers:
        workers[0].terminate()
        workers.pop(0).wait(timeout=30)
    return workers


@pytest.fixture
def log(run, tmp_path):
    def log(*epochs):
        for epoch in epochs:
            torch.save(dino_checkpoint(epoch, next(SEEDS)), tmp_path / "checkpoint.pth")
            run.log_checkpoint(tmp_path / "checkpoint.pth")
        run.metrics()  # sends them

    return log


def jobs(platform, run, columns="state"):
    """Without the floor's, which only the first run has."""
    own = f"run_id = {run.id} AND title NOT LIKE '%random weights'"
    return platform.sql(f"SELECT {columns} FROM jobs WHERE {own} ORDER BY id")


def until_running(platform, run):
    until(lambda: ("running",) in jobs(platform, run))


def assert_scored_once(platform, run, epochs):
    run.wait(timeout=180)
    table = run.metrics()
    assert table["epoch"] == epochs
    assert all(None not in table[name] for name in ("rankme", "lidar", "alpha_req", "crc_f1"))
    assert jobs(platform, run) == [("done",)] * len(epochs)
    # A job's log gets a line in the very transaction that saves a result.
    assert [text.count(" took ") for (text,) in jobs(platform, run, "log")] == [4] * len(epochs)


def is_gone(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or stat.read_text().split()[2] == "Z"


@pytest.mark.parametrize(("ending", "losses"), [(signal.SIGKILL, 1), (signal.SIGTERM, 0)])
def test_a_worker_is_ended(platform, run, log, no_worker, ending, losses):
    doomed = platform.start_worker()
    log(1)
    until_running(platform, run)
    (child,) = until(lambda: children(doomed))
    doomed.send_signal(ending)
    doomed.wait(timeout=30)
    until(lambda: is_gone(child))
    successor = platform.start_worker()
    assert_scored_once(platform, run, [1])
    assert jobs(platform, run, "attempt, losses") == [(2, losses)]
    successor.terminate()
    assert successor.wait(timeout=30) == 0


def test_a_hung_child_loses_its_job(platform, run, log, no_worker, monkeypatch):
    monkeypatch.setitem(platform.variables, "HISTOPICK_STALL_SECONDS", "3")
    impatient = platform.start_worker()
    log(1)
    (child,) = until(lambda: children(impatient))
    os.kill(child, signal.SIGSTOP)
    until(lambda: "no progress for 3 s" in jobs(platform, run, "log")[0][0])
    impatient.terminate()
    impatient.wait(timeout=30)
    assert is_gone(child)
    monkeypatch.delitem(platform.variables, "HISTOPICK_STALL_SECONDS")
    no_worker.append(platform.start_worker())
    assert_scored_once(platform, run, [1])


def test_a_frozen_worker_wakes_after_its_lease(platform, run, log, no_worker, workers):
    frozen = platform.start_worker()
    log(1)
    until_running(platform, run)
    pids = [frozen.pid, *until(lambda: children(frozen))]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    workers.append(platform.start_worker())
    until(lambda: jobs(platform, run, "attempt") == [(2,)])
    for pid in reversed(pids):
        os.kill(pid, signal.SIGCONT)
    until(lambda: "no longer this worker's" in frozen.log.read_text())
    frozen.terminate()
    frozen.wait(timeout=30)
    assert_scored_once(platform, run, [1])
    assert jobs(platform, run, "attempt") == [(2,)]


def test_redis_is_emptied(platform, run, log, worker):
    worker.send_signal(signal.SIGSTOP)
    log(1, 2, 3)
    broker = redis.from_url(platform.servers.broker_url)
    until(lambda: broker.llen(queue_of("cpu")))
    broker.flushall()
    worker.send_signal(signal.SIGCONT)
    assert_scored_once(platform, run, [1, 2, 3])


def test_redis_is_down(platform, run, log, worker):
    platform.servers.redis.stop()
    try:
        log(1)
        assert platform.http.get("/readyz").is_success
        assert_scored_once(platform, run, [1])
    finally:
        platform.servers.redis.start()


def test_messages_come_twenty_times(platform, run, log, worker):
    app = celery_app(StoreSettings(broker_url=platform.servers.broker_url))
    log(1, 2)
    for _ in range(20):
        app.send_task(WAKE_TASK, queue=queue_of("cpu"))
    assert_scored_once(platform, run, [1, 2])
    until(lambda: not redis.from_url(platform.servers.broker_url).llen(queue_of("cpu")))
    assert jobs(platform, run, "attempt") == [(1,), (1,)]


@pytest.mark.parametrize("name", ["postgres", "minio"])
def test_a_store_restarts(platform, run, log, worker, name):
    server, epochs = getattr(platform.servers, name), [1, 2, 3, 4, 5, 6]
    worker.send_signal(signal.SIGSTOP)
    log(*epochs)
    worker.send_signal(signal.SIGCONT)
    until(lambda: ("done",) in jobs(platform, run))
    server.stop()
    try:
        assert platform.http.get("/readyz").status_code == 503
        response = platform.http.get(f"/v1/runs/{run.id}/checkpoints/1/weights")
        assert (response.status_code, response.json()["status"]) == (503, 503)
        time.sleep(3)
    finally:
        server.start()
    assert_scored_once(platform, run, epochs)


def test_a_frozen_store_gives_503_and_no_hang(platform, run):
    ((dataset,),) = platform.sql("SELECT name FROM datasets")
    platform.servers.minio.process.send_signal(signal.SIGSTOP)
    try:
        response = platform.http.put(
            f"/v1/runs/{run.id}/suite", json={"benchmarks": {"b": dataset}}
        )
        assert response.status_code == 503
    finally:
        platform.servers.minio.process.send_signal(signal.SIGCONT)


def test_the_api_is_killed_in_mid_upload(platform, run, log, worker, monkeypatch):
    monkeypatch.setattr(connection, "PART_BYTES", 1_000_000)
    read_range, starts = connection.read_range, []

    def killing(path, start, length):
        starts.append(start)
        content = b"".join(read_range(path, start, length))
        yield content[:1000]
        if start == 1_000_000 and starts.count(start) == 2:  # the first read only hashes
            platform.api.kill()
            platform.api.wait()
            platform.api = platform.start_api()
        yield content[1000:]

    monkeypatch.setattr(connection, "read_range", killing)
    log(1)
    assert_scored_once(platform, run, [1])
    assert [starts.count(start) - 1 for start in (0, 1_000_000, 2_000_000)] == [1, 2, 1]


def test_clients_register_one_epoch_at_once(platform, run, worker, tmp_path):
    torch.save(dino_checkpoint(1, next(SEEDS)), file := tmp_path / "checkpoint.pth")
    path = f"/v1/runs/{run.id}/checkpoints"

    def put(epoch, content):
        return platform.http.put(f"{path}/{epoch}/weights", content=content).status_code

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(put, [1] * 6, [file.read_bytes()] * 6)) == [200] * 6
        rivals = []
        for _ in range(2):
            torch.save(dino_checkpoint(2, next(SEEDS)), file)
            rivals.append(file.read_bytes())
        assert sorted(pool.map(put, [2, 2], rivals)) == [200, 409]
    assert_scored_once(platform, run, [1, 2])


def test_a_training_loop_outlives_an_outage(platform, run, worker, tmp_path, home):
    platform.api.kill()
    platform.api.wait()
    with platform.client() as restarted:
        assert restarted.run(run.name).id == run.id
    for epoch in (1, 2):
        torch.save(dino_checkpoint(epoch, next(SEEDS)), file := tmp_path / "checkpoint.pth")
        run.log_checkpoint(file, loss=epoch)
    file.unlink()
    assert len(list(home.glob("spool/*/*/weights"))) == 2
    platform.api = platform.start_api()
    until(lambda: len(jobs(platform, run)) == 2)  # with no further call
    assert_scored_once(platform, run, [1, 2])
    assert run.metrics()["loss"] == [1, 2]
    assert not list(home.glob("spool/*/*/weights"))


def test_slides_are_tiled_and_a_killed_training_job_resumes_on_another_worker(
    platform, home, tmp_path, no_worker
):
    def cli(*arguments):
        return json.loads(
            finish(start(*arguments, "--json", url=platform.url, token=platform.token))[0]
        )

    for seed in range(3):
        write_slide(tmp_path / "slides" / f"{seed}.tif", tissue_on_glass(seed))
    evaluator, first = (platform.start_worker("--pool", pool) for pool in ("cpu", "train"))
    cli("tile", tmp_path / "slides", "--dataset", "luad", "--mpp", 0.5)
    config = write_toml(tmp_path / "c.toml", train=TINY_TRAINING | {"epochs": 30, "save_every": 5})
    flags = ["--tiles", "luad", "--config", config, "--rank-metrics", "rankme"]
    job = cli("train", "--run", "queued", "--queue", *flags)["job"]
    with platform.client() as client:
        run = client.run("queued")
        until(lambda: run.metrics()["epoch"])
        assert "Job started" in first.log.read_text()
        first.kill()
        second = platform.start_worker("--pool", "train")
        run.wait(200)
        assert "Resuming from step" in cli("job", "logs", job)["log"]
        assert run.metrics() == cli("train", "--run", "direct", *flags)["table"]
    for worker in (evaluator, second):
        worker.kill()
