import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

import histopick
from histopick.client import connection
from tests.processes import finish, listening, start, until
from tools.servers import free_port

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def cli(platform, home):
    def cli(*arguments, status=0, token=platform.token):
        return finish(start(*arguments, url=platform.url, token=token), status)

    return cli


def test_two_workers_give_the_embedded_scores(platform, cli, tiles, checkpoints, tmp_path):
    (tmp_path / "small.toml").write_text("repeats = 2\nlidar = { tiles = 8, views = 3 }")
    command = ["evaluate", checkpoints, "--tiles", tiles, f"--benchmark=crc={tiles}", "--json"]
    command += ["--config", tmp_path / "small.toml"]
    workers = [platform.start_worker("--pool", pool) for pool in ("cpu", "cpu", "train")]
    shared = json.loads(cli(*command)[0])
    embedded = json.loads(finish(start(*command, home=tmp_path / "embedded"))[0])
    assert (shared["table"], shared["picks"]) == (embedded["table"], embedded["picks"])
    assert ["Job is done" in worker.log.read_text() for worker in workers] == [True, True, False]
    assert not (tmp_path / "home" / "histopick.db").exists()


def test_the_curl_walk_through_of_the_docs(platform, cli, tiles, checkpoints):
    cli("dataset", "add", "crc", tiles)
    platform.start_worker()
    script = re.search(r"## REST.*?```sh\n(.*?)```", (DOCS / "api.md").read_text(), re.S)[1]
    variables = os.environ | {"HISTOPICK_URL": platform.url, "HISTOPICK_TOKEN": platform.token}
    output = subprocess.check_output(
        ["bash", "-ec", script], env=variables, cwd=checkpoints, timeout=200
    )
    selection = json.loads(output.splitlines()[-1])
    assert (selection["picks"]["all_round"]["epoch"], selection["provisional"]) == (5, False)


def test_tokens_sharing_and_history(platform, cli, run):
    reader = cli("token", "create", "--role", "reader", "--name", "Dashboard")[0].strip()
    assert (
        "needs a token of the role writer"
        in cli("run", "delete", run.name, status=2, token=reader)[1]
    )
    (made,) = (t for t in json.loads(cli("token", "list", "--json")[0]) if t["name"] == "Dashboard")
    cli("token", "revoke", made["id"])
    assert "revoked" in cli("run", "list", status=2, token=reader)[1]

    run.log_checkpoint(epoch=3, metrics={"rankme_mine": 1, "bach_f1": 0.5})
    run.metrics()
    cli("run", "share", run.name)
    other = platform.admin("token", "--team", "colon", "--role", "writer")
    assert (
        json.loads(cli("select", f"lung/{run.name}", "--json", token=other)[0])["picks"][
            "all_round"
        ]["epoch"]
        == 3
    )
    with histopick.Client(platform.url, other) as client:
        with pytest.raises(histopick.InputError, match="may only read"):
            client.run(f"lung/{run.name}").log_checkpoint(epoch=1)
        theirs = client.run(run.name)
        for epoch in range(4, 14):  # two teams' clients, on one home
            theirs.log_checkpoint(epoch=epoch)
            run.log_checkpoint(epoch=epoch)
        assert [3, *theirs.metrics()["epoch"]] == run.metrics()["epoch"] == list(range(3, 14))
    assert f"made run {run.name} visible to the lab" in cli("history")[0]


def test_what_a_dead_loop_spooled_is_sent_later_and_a_refusal_is_kept(
    platform, cli, run, checkpoints, home
):
    loop = f"""if True:
        import histopick, os
        run = histopick.Client().run({run.name!r})
        histopick.client.spool.Spool._send_all = lambda self: None
        run.log_checkpoint("checkpoint0000.pth", epoch=1)
        run.log_checkpoint("checkpoint0004.pth", epoch=1)
        run.log_checkpoint(epoch=2, loss=0.5)
        os._exit(0)
    """
    variables = os.environ | {"HISTOPICK_URL": platform.url, "HISTOPICK_TOKEN": platform.token}
    subprocess.run([sys.executable, "-c", loop], env=variables, cwd=checkpoints, check=True)
    assert platform.http.get(f"/v1/runs/{run.id}/metrics").json()["epoch"] == []
    (newer := next(home.glob("spool/*")) / "0").mkdir()
    (newer / "entry.json").write_text('{"format": 2}')
    report = cli("doctor", status=1)[0]
    assert "other weights for epoch 1" in report
    assert "entry.json: format" in report
    assert run.metrics()["loss"] == [None, 0.5]
    (kept,) = home.glob("spool/*/refused-*/weights")
    assert str(kept.parent) in cli("doctor", status=1)[0]
    assert kept.read_bytes() == (checkpoints / "checkpoint0004.pth").read_bytes()


def test_a_stored_name_is_looked_up_on_the_clients_own_server(platform, run, checkpoints):
    run.log_checkpoint(checkpoints / "checkpoint0000.pth")
    run.metrics()
    run.log_checkpoint(f"{run.name}@1", epoch=2)
    assert run.metrics()["epoch"] == [1, 2]


def test_a_broken_download_resumes(platform, home, tmp_path, monkeypatch):
    content, iter_bytes, ranges = os.urandom(3_000_000), httpx2.Response.iter_bytes, []
    run = platform.http.post("/v1/runs", json={"name": "download"}).json()["id"]
    platform.http.put(f"/v1{(path := f'/runs/{run}/checkpoints/1/weights')}", content=content)

    def breaking(response):
        ranges.append(response.request.headers.get("range"))
        for chunk in iter_bytes(response, 1_000_000):
            yield chunk
            if len(ranges) == 1:
                raise httpx2.ReadError("cut")

    monkeypatch.setattr(httpx2.Response, "iter_bytes", breaking)
    with platform.client() as client:
        assert (
            connection.Transfers(client.api.http).download(path, tmp_path / "w").read_bytes()
            == content
        )
    assert ranges == [None, "bytes=1000000-"]


def test_services_run_apart_and_are_observable(platform):
    url = f"http://127.0.0.1:{(port := free_port())}"
    replica = platform.start_api("--only", "selection", port=port)
    run = platform.http.post("/v1/runs", json={"name": "apart"}).json()["id"]
    platform.http.put(f"/v1/runs/{run}/checkpoints/7", json={"metrics": {"rankme": 1, "f1": 1}})
    response = platform.http.post(
        f"{url}/v1/selections", json={"run": run}, headers={"X-Request-ID": "r-1"}
    )
    assert (response.json()["picks"]["all_round"]["epoch"], response.headers["x-request-id"]) == (
        7,
        "r-1",
    )
    assert platform.http.get(f"{url}/v1/runs").status_code == 404
    assert httpx2.get(f"{platform.url}/v1/runs", trust_env=False).status_code == 401

    figures = platform.http.get(f"{url}/metrics").text
    assert 'seconds_count{method="POST",route="/v1/selections",status="201"} 1.0' in figures
    assert 'histopick_jobs{pool="gpu",state="queued"} 0.0' in figures
    lines = [json.loads(line) for line in replica.log.read_text().splitlines()]
    assert [line["status"] for line in lines if line.get("request_id") == "r-1"] == [201]
    assert platform.token not in replica.log.read_text()
    assert "libtorch" not in Path(f"/proc/{replica.pid}/maps").read_text()


def test_a_wrong_setting_stops_a_process_at_its_start(platform, home):
    settings = {
        name.removeprefix("HISTOPICK_"): value for name, value in platform.variables.items()
    }

    def complaint(command, status, **changes):
        return "".join(finish(start(command, **settings | changes), status))

    assert "FAILED" not in complaint("doctor", 0)
    assert "HISTOPICK_S3_*" in complaint("doctor", 1, S3_SECRET_KEY="wrong")
    assert "HISTOPICK_BROKER_URL" in complaint("worker", 2, BROKER_URL="")
    assert "admin migrate" in complaint(
        "serve", 2, DATABASE_URL=platform.servers.database_url("postgres")
    )


def test_a_homes_server_takes_a_teams_token_too(home):
    server = start("serve", "--host", "127.0.0.2", "--port", port := free_port())
    try:
        until(lambda: listening(port, "127.0.0.2"))
        with httpx2.Client(base_url=f"http://127.0.0.2:{port}", trust_env=False) as http:
            assert http.get("/v1/runs").status_code == 401
            token = finish(start("admin", "token", "--team", "local", "--role", "reader"))[
                0
            ].strip()
            assert http.get("/v1/runs", headers={"Authorization": f"Bearer {token}"}).is_success
    finally:
        server.kill()
        server.communicate()
