"""The deployments' own commands, variables and probes, run on real stores."""

import json
import os
import re
import signal
import ssl
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx2
import psycopg2
import pytest
from safetensors.torch import load

import histopick
from tests.deployment.definitions import (
    OVERLAYS,
    ROOT,
    from_compose,
    from_overlay,
    of_kind,
    secret_of,
)
from tests.deployment.host import FIRST_TOKEN, hosting
from tests.processes import finish, listening, start, until
from tools.fixtures.miniatures import (
    SMALL_SAMPLES,
    TINY_MISO,
    TINY_TRAINING,
    write_class_folders,
    write_dino_run,
    write_toml,
)
from tools.folders import KATHER
from tools.servers import free_port

ON_THE_CPU = SMALL_SAMPLES | {"pool": "cpu"}

only_small = pytest.mark.parametrize("host", ["small"], indirect=True)


@pytest.fixture
def host(hosts, request):
    return hosts(request.param)


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("tiles"))


@pytest.mark.parametrize("host", ["compose", *OVERLAYS], indirect=True)
def test_the_main_job_runs_through_the_one_url(host, tiles, tmp_path, home):
    worker = host.start("worker-cpu")
    host.until_healthy(worker)
    command = [
        "evaluate",
        "--run=run",
        write_dino_run(tmp_path / "run", [1, 2]),
        "--tiles",
        tiles,
        "--json",
    ]
    command += [
        f"--benchmark=crc={tiles}",
        "--config",
        write_toml(tmp_path / "c.toml", **ON_THE_CPU),
    ]
    selection = json.loads(finish(start(*command, url=host.url, token=host.token))[0])
    assert (selection["table"]["epoch"], selection["provisional"]) == ([1, 2], False)
    finish(start("compare", "run", url=host.url, token=host.token))

    with httpx2.Client(
        base_url=host.url, trust_env=False, follow_redirects=True, timeout=60
    ) as browser:
        browser.post("/sign-in", data={"token": host.token}, headers={"Origin": host.url})
        assert selection["picks"]["all_round"]["file"] in browser.get("/runs/1").text
        for path in (
            "/docs",
            "/openapi.json",
            "/static/vega.js",
            "/runs/1/charts/metrics.png",
            "/datasets/1",
            "/runs/1/checkpoints/1",
            f"/v1/selections/{selection['id']}",
            "/compare?run=1",
        ):
            assert browser.get(path).status_code == 200, path

    worker.send_signal(signal.SIGSTOP)
    os.utime(worker.file("/tmp/pulse"), (0, 0))
    assert not worker.passes_probes()
    worker.kill()


@pytest.mark.parametrize("host", ["compose"], indirect=True)
def test_downloads_and_moved_files_behind_tls_and_a_dashboard_of_its_own(host, tmp_path, home):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    make += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(make, check=True, capture_output=True)
    url, trusted = f"https://127.0.0.1:{port}", ssl.create_default_context(cafile=certificate)
    site = f"{url} {{\nbind 127.0.0.1\ntls {certificate} {key}\nreverse_proxy {host.url}\n}}"
    (tmp_path / "Caddyfile").write_text(f"{{\nadmin off\nauto_https off\n}}\n{site}")
    host.start_caddy(tmp_path)
    until(lambda: listening(port))

    [file] = write_dino_run(tmp_path / "run", [1]).iterdir()
    with (
        histopick.Client(host.url, host.token) as client,
        httpx2.Client(
            base_url=url, verify=trusted, trust_env=False, headers={"Accept": "text/html"}
        ) as browser,
    ):
        (run := client.run("moved")).log_checkpoint(file, metrics={"f1": 0.5})
        signed_in = browser.post("/sign-in", data={"token": host.token}, headers={"Origin": url})
        assert {"Secure", "HttpOnly"} <= {*signed_in.headers["set-cookie"].split("; ")}
        run.metrics()
        file.chmod(0o440)
        assert run.select().recommended.file == file.name
        file.rename(tmp_path / "away")
        assert run.select().recommended.file is None
        link = re.search(r'href="([^"]+)">Download', browser.get(f"/runs/{run.id}").text)[1]
        assert {key.split(".")[0] for key in load(browser.get(link).content)} == {"student"}
        missing = browser.get(link.replace("checkpoints/1", "checkpoints/2"))
        assert (missing.status_code, "<h1>That did not work" in missing.text) == (404, True)
        assert (
            browser.post(f"/runs/{run.id}/jobs/cancel", headers={"Origin": url}).status_code == 303
        )


@pytest.mark.parametrize("host", ["compose", "small"], indirect=True)
def test_every_other_kind_of_job_runs(host, real_data, tmp_path, home):
    def run(*command):
        return json.loads(finish(start(*command, "--json", url=host.url, token=host.token))[0])

    on_the_cpu = [word.replace("last", "cpu") for word in host.containers["worker-train"].command]
    workers = [
        host.start("worker-cpu"),
        host.start("worker-train", on_the_cpu, HISTOPICK_REQUIRE_GPU="false"),
    ]
    host.until_healthy(*workers)
    settings = {"pool": "cpu", "repeats": 1, "linear": {"tiles": 200}}
    settings["nuclei"] = {"crop": 224, "light": {"steps": 4}}
    settings["train"] = TINY_TRAINING | {"epochs": 2, "loaders": 1}
    config = ["--profile=quick", "--config", write_toml(tmp_path / "c.toml", **settings)]
    real = [
        real_data / "checkpoints/dino-run/checkpoint.pth",
        f"--benchmark=k={real_data / KATHER}",
    ]
    scored = run("evaluate", *real, f"--benchmark=m={real_data / 'MoNuSeg'}", *config)["table"]
    assert (scored["k_f1"][0] > 0.25, 0 <= scored["m_aji"][0] <= 1) == (True, True)

    run("tile", real_data / "slides", "--dataset=slide", "--mpp=0.5", "--per-slide=16")
    training = run("train", "--run=trained", "--queue", "--tiles=slide", *config)
    with histopick.Client(host.url, host.token) as client:
        assert client.api.wait_for(client.api.job(training["job"]), print).state == "done"
        client.run("trained").wait()
        assert client.run("trained").metrics()["rankme"][-1] > 1
    login = {"Authorization": f"Bearer {host.token}"}
    with httpx2.Client(base_url=f"{host.url}/v1", headers=login, trust_env=False) as api:
        miso = {"scenario": "EVP", "profile": "quick", "config": TINY_MISO, "pool": "cpu"}
        job = api.post("/miso", json=miso).json()["id"]
        until(
            lambda: time.sleep(0.5) or api.get(f"/jobs/{job}").json()["state"] in ("done", "failed")
        )
        assert len(api.get(f"/miso/{job}").json()["losses"]) == 1
    for worker in workers:
        worker.terminate()
    assert [worker.wait(60) for worker in workers] == [0, 0]


@pytest.mark.parametrize("host", ["compose", "small"], indirect=True)
def test_a_gpu_worker_without_a_gpu_stops(host):
    for name in ("worker-gpu", "worker-train"):
        assert re.search("torch finds no usable GPU|hides every GPU", host.run(name, status=2))


@only_small
@pytest.mark.parametrize(
    ("container", "variable", "value", "status"),
    [
        ("migrate", "DATABASE_URL", "", 2),
        ("migrate", "SCALER_URL", "postgresql://scaler@db/histopick", 2),
        ("registry", "S3_SECRET_KEY", "", 2),
        ("registry", "S3_ENDPOINT", "http://127.0.0.1:{}", 1),
        ("registry", "BROKER_URL", "redis://127.0.0.1:{}/0", 1),
        ("selection", "DATABASE_URL", "postgresql://u:p@127.0.0.1:{}/histopick", 1),
        ("worker-cpu", "BROKER_URL", "", 2),
        ("dashboard", "URL", "", 2),
    ],
)
def test_a_missing_secret_or_store_is_named(host, container, variable, value, status):
    change = {f"HISTOPICK_{variable}": value.format(free_port())}
    assert f"HISTOPICK_{variable}" in (log := host.run(container, status=status, **change))
    assert "Traceback" not in log


def test_a_lone_service_beyond_loopback_does_not_fall_back_on_sqlite(home):
    process = start("serve", "--only", "selection", "--host", "0.0.0.0", "--port", 0)
    assert "HISTOPICK_DATABASE_URL" in finish(process, 2)[1]


@only_small
def test_make_up_prints_a_token_only_once(host):
    assert host.token.startswith("hp_")
    assert "hp_" not in host.run("registry", FIRST_TOKEN)


@only_small
def test_services_refuse_a_newer_schema(host):
    host.until_healthy(worker := host.start("worker-cpu", HISTOPICK_POLL_SECONDS="0.2"))
    [(current,)] = host.servers.sql("SELECT * FROM alembic_version", "histopick")
    host.servers.sql("UPDATE alembic_version SET version_num = 'later'", "histopick")
    try:
        assert [service.passes_probes() for service in host.services[:2]] == [False, False]
        until(lambda: "No job can be taken: A newer histopick" in worker.log.read_text())
        worker.kill()
        for name in ("migrate", "worker-cpu"):
            assert "Upgrade histopick" in host.run(name, status=2)
    finally:
        host.servers.sql(f"UPDATE alembic_version SET version_num = '{current}'", "histopick")


def as_scaler(host, query):
    [reference] = of_kind("small", "TriggerAuthentication")["scaler"]["spec"]["secretTargetRef"]
    with closing(psycopg2.connect(host.local(secret_of("small")[reference["key"]]))) as connection:
        (cursor := connection.cursor()).execute(query)
        return cursor.fetchone()[0]


def wanted(host, pool):
    [trigger] = of_kind("small", "ScaledJob")[f"worker-{pool}"]["spec"]["triggers"]
    return as_scaler(host, trigger["metadata"]["query"])


@only_small
@pytest.mark.parametrize(
    "query",
    ["SELECT spec FROM jobs", "SELECT count(*) FROM tokens", "UPDATE jobs SET state = 'done'"],
)
def test_the_scaler_may_only_count(host, query):
    with pytest.raises(psycopg2.errors.InsufficientPrivilege):
        as_scaler(host, query)


@only_small
def test_the_scalers_rule_goes_from_zero_and_back_with_no_job_begun_twice(host, tmp_path, home):
    tiles = write_class_folders(tmp_path / "tiles", seed=1)  # on which no floor is stored yet
    most, workers, counts = 2, [], []
    command = [word.replace("300", "1") for word in host.containers["worker-cpu"].command]

    def scale():
        """KEDA's default strategy, which starts what the query lacks, and stops nothing."""
        alive = sum(worker.poll() is None for worker in workers)
        lacking = max(0, min(wanted(host, "cpu"), most) - alive)
        workers.extend(
            host.start("worker-cpu", command, HISTOPICK_POLL_SECONDS="0.2") for _ in range(lacking)
        )
        counts.append(alive + lacking)
        return not counts[-1]

    with histopick.Client(host.url, host.token) as client:
        run = client.run("scaled")
        run.set_suite(tiles, {"crc": tiles}, config=SMALL_SAMPLES)
        *burst, late = sorted(write_dino_run(tmp_path / "run", range(11, 16)).glob("*.pth"))
        assert [wanted(host, pool) for pool in ("cpu", "gpu", "train")] == [0, 0, 0]
        for file in burst:
            run.log_checkpoint(file)
        run.metrics()  # sends them
        assert [wanted(host, pool) for pool in ("cpu", "gpu", "train")] == [0, 4 + 1, 0]  # a floor
        run.set_suite(tiles, {"crc": tiles}, config=ON_THE_CPU)
        assert [wanted(host, pool) for pool in ("cpu", "gpu", "train")] == [4 + 1, 0, 0]

        until(lambda: scale() or not wanted(host, "cpu"), 240)
        run.log_checkpoint(late)  # as the workers are about to leave
        run.metrics()
        until(scale, 240)
        assert None not in run.metrics()["crc_f1"]
    assert (max(counts), {worker.returncode for worker in workers}) == (most, {0})
    attempts = f"SELECT DISTINCT state, attempt FROM jobs WHERE run_id = {run.id}"
    assert host.servers.sql(attempts, "histopick") == [("done", 1)]


def admin(host, action):
    """On Compose the manual has you run `migrate` as yourself, with a folder of yours."""
    if action in host.containers:
        return host.run(action)
    host.containers["admin"] = replace(
        host.containers["migrate"], user=1234, mounts={"/backup": "bind"}
    )
    return host.run("admin", ["admin", action, "/backup"])


@pytest.mark.parametrize("host", ["compose", "small"], indirect=True)
def test_a_backup_is_restored_into_empty_stores(host, tmp_path, runtime):
    admin(host, "backup")
    (host.folder / "backup").rename(tmp_path / "backup")
    same = from_compose() if "proxy" in host.containers else from_overlay("small")
    with hosting(same, same, tmp_path, runtime) as empty:
        assert "Restored" in admin(empty, "restore")
        assert empty.servers.sql("SELECT hash FROM tokens", "histopick")
        for query in ("SELECT hash FROM tokens", "SELECT scores::text FROM results ORDER BY 1"):
            assert empty.servers.sql(query, "histopick") == host.servers.sql(query, "histopick")


@only_small
def test_the_slurm_script_starts_a_worker_that_leaves_when_idle(host, tmp_path):
    variables = host.containers["registry"].environment | {"HISTOPICK_POLL_SECONDS": "0.2"}
    (file := tmp_path / "stores.env").write_text(
        "".join(f"{k}={host.local(v)}\n" for k, v in variables.items())
    )
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    log = subprocess.check_output(
        ["bash", ROOT / "deploy/worker.sbatch", file, "train"],
        env={"PATH": path, "SLURM_TMPDIR": tmp_path, "IDLE_SECONDS": "2"},
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
    assert "No job has come for 2 s" in log
    assert next(tmp_path.glob("histopick-*")).stat().st_mode & 0o777 == 0o700
