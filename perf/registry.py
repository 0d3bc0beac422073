"""The API beside MLflow on one PostgreSQL, selections in a large database, and a 4 GB upload."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import torch

import histopick
from perf.footprint import anonymous_bytes
from perf.timing import ratios
from tools.fixtures.miniatures import timm_vit
from tools.folders import scratch_home
from tools.servers import Servers, free_port, running_servers
from tools.stack import Platform
from tools.targets import report

METRICS = ["rankme", "lidar", "alpha_req", "a_f1", "b_f1", "c_f1", "d_aji", "e_aji", "f_aji"]
CLIENTS, REQUESTS, STEPS = 8, 20, 1000
MLFLOW_OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def client_of(url: str, **headers: str) -> httpx2.Client:
    hooks = {"response": [httpx2.Response.raise_for_status]}
    return httpx2.Client(
        base_url=url, headers=headers, event_hooks=hooks, trust_env=False, timeout=60
    )


@contextmanager
def running_mlflow(program: str, servers: Servers, folder: Path) -> Iterator[httpx2.Client]:
    """With one server process, as histopick has here."""
    servers.sql("CREATE DATABASE mlflow")
    database = servers.database_url("mlflow").replace("postgresql:", "postgresql+psycopg2:")
    command = [
        Path(program).absolute(),
        "server",
        "--workers",
        "1",
        "--port",
        str(port := free_port()),
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    process = subprocess.Popen(
        [*command, "--backend-store-uri", database],
        env=os.environ | MLFLOW_OFFLINE,
        cwd=folder,
        **quiet,
    )
    try:
        with client_of(f"http://127.0.0.1:{port}/api/2.0/mlflow") as http:
            for _ in range(180):
                with suppress(httpx2.HTTPError):
                    http.get("/experiments/get", params={"experiment_id": "0"})
                    break
                time.sleep(1)
            yield http
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def new_run(ours: httpx2.Client, epochs: int = 0) -> int:
    run = ours.post("/runs", json={"name": str(time.time_ns())}).json()["id"]
    if epochs:
        columns = {name: torch.rand(epochs).tolist() for name in METRICS}
        ours.post(f"/runs/{run}/metrics", json={"epochs": list(range(epochs)), "columns": columns})
    return run


def compare_with_mlflow(ours: httpx2.Client, theirs: httpx2.Client) -> None:
    def their_run() -> str:
        return theirs.post("/runs/create", json={"experiment_id": "0"}).json()["run"]["info"][
            "run_id"
        ]

    def log_batch(run: str, *steps: int) -> None:
        points = [
            {"key": m, "value": 0.5, "timestamp": 1, "step": s} for s in steps for m in METRICS
        ]
        theirs.post("/runs/log-batch", json={"run_id": run, "metrics": points})

    def record(run: int, epoch: int) -> None:
        ours.put(f"/runs/{run}/checkpoints/{epoch}", json={"metrics": dict.fromkeys(METRICS, 0.5)})

    def together(send: Callable, runs: list) -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda run: [send(run, next(steps)) for _ in range(REQUESTS)], runs))

    steps = itertools.count()
    their_runs, our_runs = (
        [their_run() for _ in range(CLIENTS)],
        [new_run(ours) for _ in range(CLIENTS)],
    )
    measured = ratios(
        lambda: together(log_batch, their_runs), lambda: together(record, our_runs), 5
    )
    report("Recording an epoch from 8 clients, faster than MLflow", measured, at_least=3)

    long_run, our_long_run = their_run(), new_run(ours, STEPS)
    for start in range(0, STEPS, 100):
        log_batch(long_run, *range(start, start + 100))
    measured = ratios(
        lambda: [
            theirs.get(
                "/metrics/get-history",
                params={"run_id": long_run, "metric_key": m, "max_results": STEPS},
            ).json()
            for m in METRICS
        ],
        lambda: ours.get(f"/runs/{our_long_run}/metrics").json(),
        rounds=7,
    )
    report("Reading 9 histories of 1,000 steps, faster than MLflow", measured, at_least=10)


def fill(platform: Platform, runs: int) -> None:
    """Copies of run 1, made in SQL because that is quick."""
    statements = f"""
        INSERT INTO runs (team_id, name, visibility, warnings, expects_more)
            SELECT 1, n::text, 'team', '[]', false FROM generate_series(2, {runs}) n;
        INSERT INTO checkpoints (run_id, epoch)
            SELECT r.id, c.epoch FROM runs r, checkpoints c WHERE r.id > 1;
        INSERT INTO metrics (run_id, name)
            SELECT r.id, m.name FROM runs r, metrics m WHERE r.id > 1;
        ANALYZE;
        INSERT INTO scores (checkpoint_id, metric_id, value) SELECT c.id, m.id, random()
            FROM checkpoints c JOIN metrics m USING (run_id) WHERE run_id > 1;
        ANALYZE;
    """
    platform.servers.sql(statements, platform.variables["HISTOPICK_S3_BUCKET"])


def compare_sizes(small: httpx2.Client, large: httpx2.Client) -> None:
    def select(http: httpx2.Client) -> None:
        for run in range(1, 11):
            http.post("/selections", json={"run": run})

    measured = ratios(lambda: select(large), lambda: select(small), 7)
    report("A selection among 1,000 runs, over one among 10", measured, at_most=1.5)


def measure_upload(platform: Platform, api: int, token: str, folder: Path) -> None:
    torch.save(timm_vit().state_dict(), folder / "0.pth")
    large = timm_vit(embed_dim=1024, num_heads=16, depth=80)
    torch.save(large.state_dict(), folder / "1.pth")
    del large
    with histopick.Client(platform.url, token) as client:
        run = client.run("large")
        client.run("small").log_checkpoint(folder / "0.pth")  # loads what is loaded only once
        client.flush()
        pids, done = {"client": os.getpid(), "API": api}, threading.Event()
        before = {name: anonymous_bytes(pid) for name, pid in pids.items()}
        peaks = dict(before)

        def watch() -> None:
            while not done.wait(0.02):
                peaks.update(
                    {name: max(peaks[name], anonymous_bytes(pid)) for name, pid in pids.items()}
                )

        threading.Thread(target=watch).start()
        try:
            run.log_checkpoint(folder / "1.pth")
            client.flush()
        finally:
            done.set()
    size = (folder / "1.pth").stat().st_size / 1e9
    for name in pids:
        extra = (peaks[name] - before[name]) / 1e6
        report(
            f"Logging a {size:.1f} GB checkpoint, extra memory in the {name}",
            [extra],
            " MB",
            at_most=100,
        )


@contextmanager
def lab_of(
    runs: int, servers: Servers, folder: Path
) -> Iterator[tuple[Platform, int, str, httpx2.Client]]:
    (folder := folder / str(runs)).mkdir()
    with Platform(servers, folder) as platform:
        token, api = (
            platform.admin("token", "--team", "lab", "--role", "writer"),
            platform.start_api(),
        )
        with client_of(f"{platform.url}/v1", Authorization=f"Bearer {token}") as http:
            new_run(http, epochs=100)
            fill(platform, runs)
            yield platform, api.pid, token, http


with (
    scratch_home() as scratch,
    running_servers() as servers,
    lab_of(10, servers, scratch) as (platform, api, token, small),
):
    with running_mlflow(sys.argv[1], servers, scratch) as mlflow:
        compare_with_mlflow(small, mlflow)
    with lab_of(1000, servers, scratch) as (*_, large):
        compare_sizes(small, large)
    measure_upload(platform, api, token, scratch)
