import json
import os
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest

import histopick
from histopick.checkpoints import checkpoint
from tests.processes import count, finish, start, until
from tools.fixtures.miniatures import saved, timm_vit, write_class_folders, write_dino_run

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_shards_may_be_killed_and_overlap_and_are_gathered_whole(
    cli, client, tmp_path, suite, tiles, monkeypatch
):
    folder, results = write_dino_run(tmp_path / "run", range(1, 7)), tmp_path / "results"
    other = write_class_folders(tmp_path / "other", seed=1, patient="donor")
    sweep = ["evaluate", folder, *suite, "--held-out", f"other={other}", "--in-place"]
    gather = [*sweep, "--results", results]
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    killed = start(*gather, "--shard", "0/2", home=tmp_path / "unused", url="http://127.0.0.1:9")
    until(lambda: any(results.glob("*/*.zip")))
    killed.kill()
    finish(killed, -signal.SIGKILL)
    assert not (tmp_path / "unused").exists()

    def written():
        return {path: path.stat().st_ino for path in results.glob("*/*.zip")}

    first = written()
    assert "Shard 0/1 had 6 checkpoints" in cli(*gather, "--shard", "0/1").out
    assert len(written()) == 6 * 4 + 1, "one is the floor"
    assert first.items() <= written().items(), "nothing is computed twice"
    assert "had 0 checkpoints" in cli(*gather, "--shard", "7/8").out

    lost, damaged, *_ = sorted(p for p in written() if len([*p.parent.iterdir()]) == 4)
    lost.unlink()
    damaged.write_bytes(damaged.read_bytes()[:-30])
    with monkeypatch.context() as patch:  # the shards have noted each file's digest
        patch.setattr(checkpoint, "read_container", None)
        gathered = cli(*gather, "--run", "gathered", "--json")
    assert "has 22 of 24 results" in gathered.err
    assert f"{damaged} is damaged" in gathered.err
    assert count(client.api.home, "jobs WHERE decisive OR checkpoint_id IS NULL") == 1
    whole = json.loads(finish(start(*sweep, "--json", home=tmp_path / "whole"))[0])
    for field in ("table", "recommended", "picks", "warnings", "explanation"):
        assert gathered.json[field] == whole[field]
    assert any(whole["table"]["held_out_other_auc"])


def test_a_shard_whose_only_file_has_no_epoch_leaves_it_to_the_gathering(cli, tmp_path, suite):
    file = saved(tmp_path / "model", timm_vit().state_dict(), "last.pth")
    done = cli("evaluate", file, *suite, "--results", tmp_path / "results", "--shard", "0/1")
    assert "left to the gathering" in done.err


def test_a_machine_without_a_gpu_gathers_what_gpus_computed(cli, client, tmp_path, tiles):
    folder, results = write_dino_run(tmp_path / "run", [11, 12]), tmp_path / "results"
    (config := tmp_path / "plain.toml").write_text('precision = "float32"')
    gather = [
        "evaluate",
        folder,
        "--benchmark",
        f"a={tiles}",
        "--config",
        config,
        "--results",
        results,
    ]
    cli(*gather, "--shard", "0/1")
    cli("dataset", "add", "packed", tiles)
    plan = cli(*gather, "--dry-run", "--json")
    assert len(plan.json["jobs"]) == 0, "this home has packed the tiles"
    elsewhere = finish(start(*gather, "--dry-run", home=tmp_path / "new"))
    assert "are not counted, so the estimate may be too high" in elsewhere[1]
    for path in results.glob("*/*.zip"):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content.replace(b'"pool":"cpu"', b'"pool":"gpu"'))

    aside = path.rename(tmp_path / "aside")
    assert "There are jobs for a GPU" in cli(*gather, "--run", "login", status=1).err
    [job] = client.api.jobs(client.run("login").id)
    assert (job.state, job.attempt) == ("queued", 0)
    aside.rename(path)
    assert None not in cli(*gather, "--run", "login", "--json").json["table"]["a_f1"]

    config.write_text("seed = 1")
    assert "under other settings" in cli(*gather, "--run", "unlike", status=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "4/4", "results": "r"}, "from 0 to N - 1"),
        ({"shard": "1", "results": "r"}, "must be I/N"),
        ({"shard": (0, 4)}, "needs --results"),
        ({"shard": "0/4", "results": "r", "budget": 5}, "cannot share one"),
        ({"shard": "0/4", "results": "r", "tiles": "registered"}, "give it paths"),
        ({"devices": "cpu,0"}, "must be like `all`"),
        ({"devices": [0, 0]}, "name a GPU twice"),
        ({"devices": ""}, "must be like `all`"),
    ],
)
def test_a_wrong_share_or_device_is_refused(
    client, checkpoints, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(histopick.InputError, match=message):
        histopick.evaluate(checkpoints, client=client, **options)


@pytest.mark.parametrize("script", ["sweep", "worker"])
@pytest.mark.parametrize("ending", [signal.SIGUSR1, signal.SIGTERM])
def test_a_slurm_job_is_requeued_at_its_time_limit_but_not_when_cancelled(tmp_path, script, ending):
    log = tmp_path / "log"
    stand_ins = {
        "histopick": f'trap "echo stopped >> {log}; exit 143" TERM; echo "$@" >> {log}\n'
        "while :; do sleep 0.02; done",
        "scontrol": f'echo "$@" >> {log}',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_ARRAY_TASK_ID": "2",
        "SLURM_ARRAY_TASK_COUNT": "4",
    }
    variables = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = subprocess.Popen(["bash", DEPLOY / f"{script}.sbatch", os.devnull], env=variables)
    until(lambda: log.exists() and log.read_text())
    job.send_signal(ending)
    job.wait(30)
    command, *rest = log.read_text().splitlines()
    assert command.endswith("--shard 2/4") == (script == "sweep")
    assert rest == ["stopped", *["requeue 7_2"] * (ending == signal.SIGUSR1)]
