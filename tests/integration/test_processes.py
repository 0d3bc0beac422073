import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from histopick_store.settings import StoreSettings
from histopick_worker.supervisor import Setup
from tests.processes import children, count, finish, start, until
from tools.servers import free_port


def test_after_kill_9_the_same_command_finishes_with_the_same_scores(tmp_path, checkpoints, suite):
    command = ["evaluate", checkpoints, *suite, "--json"]
    unbroken = json.loads(finish(start(*command, home=tmp_path / "unbroken"))[0])

    home = tmp_path / "killed"
    moments = [
        lambda: (home / "histopick.db").exists(),
        lambda: any(home.glob("blobs/*/*/*")),
        lambda: count(home, "checkpoints"),
        lambda: any(home.glob("cache/embeddings/*/*/*.npy")),
        lambda: count(home, "results") >= 6,
    ]
    for moment in moments:
        process = start(*command, home=home)
        until(moment)
        process.kill()
        finish(process, -signal.SIGKILL)
    resumed = json.loads(finish(start(*command, home=home))[0])
    assert (resumed["table"], resumed["picks"]) == (unbroken["table"], unbroken["picks"])
    assert (count(home, "jobs"), count(home, "results")) == (4, 13)


def test_two_commands_share_a_home_and_outlive_a_dead_child(home, checkpoints, suite):
    first, second = (start("evaluate", checkpoints, "--run", run, *suite, "--json") for run in "ab")
    os.kill(until(lambda: children(first) + children(second))[0], signal.SIGKILL)
    a, b = (json.loads(finish(process)[0]) for process in (first, second))
    assert a["table"] == b["table"]
    assert (count(home, "results"), count(home, "jobs WHERE losses = 1")) == (13, 1)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_hands_its_job_back(home, checkpoints, suite, ending):
    process = start("evaluate", checkpoints, *suite)
    until(lambda: count(home, "jobs WHERE state = 'running'"))
    process.send_signal(ending)
    finish(process, 128 + ending)
    assert (
        count(home, "jobs WHERE state = 'running'")
        == 0
        < count(home, "jobs WHERE state = 'queued'")
    )


def test_a_full_disk_is_named_and_loses_nothing(tmp_path, checkpoints, suite):
    (disk := tmp_path / "disk").mkdir()
    mount = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True
    )
    if mount.returncode:
        pytest.skip("cannot mount a small disk here")

    def evaluate(status, *extra):
        return finish(start("evaluate", checkpoints, *suite, *extra, "--json", home=disk), status)

    try:
        assert f"No space left for {disk}" in evaluate(1)[1]
        subprocess.run(["mount", "-o", "remount,size=40m", disk], check=True)
        before = json.loads(evaluate(0)[0])
        free = os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize
        (disk / "filler").write_bytes(bytes(free - 80_000))
        assert f"No space left for {disk}" in evaluate(1, "--branch", "teacher")[1]
        (disk / "filler").unlink()
        assert json.loads(evaluate(0, "--branch", "student")[0])["table"] == before["table"]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_serve(home, tmp_path, checkpoints, suite):
    port = free_port()
    url, server = (
        f"http://127.0.0.1:{port}",
        start("serve", "--port", port, prefix=["env"]),
    )  # not forked
    try:
        token = server.stdout.readline().strip().rpartition("=")[2]
        out, _ = finish(
            start(
                "evaluate", checkpoints, *suite, "--json", url=url, token=token, home=tmp_path / "c"
            )
        )
        with httpx2.Client(
            base_url=url, trust_env=False, cookies={"histopick_token": token}
        ) as http:
            assert http.get("/v1/runs/1/metrics").json() == json.loads(out)["table"]
            assert "/v1/selections" in http.get("/openapi.json").json()["paths"]
        assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()
    finally:
        server.terminate()
    finish(server, 128 + signal.SIGTERM)
    assert "does not answer" in finish(start("run", "list", url=url), 1)[1]


WITHOUT_THE_SERVER_EXTRA = """
import sys
sys.modules |= dict.fromkeys(["celery", "kombu", "minio", "psycopg2", "redis"])
from histopick_cli.__main__ import main
main()
"""


def test_only_a_shared_platform_needs_the_server_extra(home, tmp_path):
    def run(*arguments, **variables):
        command = [sys.executable, "-c", WITHOUT_THE_SERVER_EXTRA, *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    for arguments in (["run", "list"], ["doctor"], ["admin", "backup", tmp_path / "backup"]):
        assert (done := run(*arguments)).returncode == 0, done.stderr
    shared = {"HISTOPICK_DATABASE_URL": f"postgresql://127.0.0.1:{free_port()}/histopick"}
    for done in (run("worker"), run("serve", "--only", "selection", **shared)):
        assert (done.returncode, "`server` extra" in done.stderr) == (2, True), done.stderr


def test_the_embedded_server_refuses_other_users_of_the_machine(client):
    assert httpx2.get(f"{client.api.http.url}/v1/runs", trust_env=False).status_code == 401


@pytest.mark.parametrize("arguments", [["--help"], ["select", "table.csv"], ["run", "list"]])
def test_light_commands_import_no_torch(home, tmp_path, arguments):
    (tmp_path / "table.csv").write_text("epoch,rankme,f1\n1,2,0.5\n")
    command = [sys.executable, "-X", "importtime", "-m", "histopick_cli", *arguments]
    imports = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "sklearn"}


def test_a_child_whose_supervisor_died_ends_quietly(home):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    home.mkdir()
    with subprocess.Popen([sys.executable, "-m", "histopick_worker.child"], **pipes) as child:
        child.stdout.close()
        setup = [StoreSettings().model_dump_json(), Setup(is_the_users_own=True).model_dump_json()]
        child.stdin.write("\n".join([*setup, "[1, 1]\n"]).encode())
        child.stdin.flush()
        assert (child.wait(60), child.stderr.read()) == (0, b"")
