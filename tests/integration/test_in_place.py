import os
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch

import histopick
from histopick._utils.files import digest_of_file, fingerprint
from histopick.checkpoints import checkpoint
from histopick.checkpoints.discovery import find_checkpoints
from histopick.client import scan
from histopick.schemas.suites import Suite
from tools.fixtures.miniatures import (
    IMAGES,
    assert_same,
    dino_checkpoint,
    timm_vit,
    write_class_folders,
    write_dino_run,
    write_tile,
)


def replace_unseen(file, content):
    """As `cp -p` of another file of the same size would."""
    before = file.stat()
    torch.save(content, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (file.stat().st_size, file.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)


def recorded(client, run):
    return {c.epoch: c for c in client.api.checkpoints(client.run(run).id)}


def stored(client, run):
    return [client.api.transfers.has(c.weights) for c in recorded(client, run).values()]


def test_in_place_stores_no_weights_and_has_a_copys_identity(
    cli, client, tmp_path, suite, monkeypatch
):
    folder = write_dino_run(tmp_path / "run", [11, 12])
    flags = [*suite, "--branch", "teacher", "--json"]
    plan = cli("evaluate", folder, *flags, "--dry-run").json
    in_place = cli("evaluate", folder, *flags, "--dry-run", "--in-place").json
    table = cli("evaluate", folder, "--run", "lies", "--in-place", *flags).json["table"]
    assert stored(client, "lies") == [False, False]

    file = cli("run", "download", "lies", "--epoch", 11, "-o", tmp_path / "got", "--json").json[0]
    route = f"/runs/{client.run('lies').id}/checkpoints/11/weights"
    (whole := tmp_path / "whole").write_bytes(client.api.http.send("GET", route).content)
    assert digest_of_file(whole) == recorded(client, "lies")[11].weights
    assert plan["disk_bytes"] - in_place["disk_bytes"] == 2 * whole.stat().st_size
    part = client.api.http.send("GET", route, headers={"Range": "bytes=9000-499999"}).content
    assert part == whole.read_bytes()[9000:500000]
    cli("export", "lies", "--epoch", 12, "-o", tmp_path / "model")
    for source, seed in ((tmp_path / "model", 1012), ("lies@11", 1011), (tmp_path / file, 1011)):
        assert_same(histopick.encoders.load(source)(IMAGES), timm_vit(seed)(IMAGES))
    assert "2 checkpoints evaluated in place" in cli("admin", "backup", tmp_path / "backup").err

    write_dino_run(folder, [13])
    cli("evaluate", folder, "--run", "lies")
    assert stored(client, "lies") == [False] * 3, "the run keeps its way"
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "read_container", None)
        cli("evaluate", folder, "--run", "lies")

    # Scored anew, and from the stored copies.
    with closing(sqlite3.connect(client.api.home / "histopick.db")) as db, db:
        db.execute("DELETE FROM results")
    shutil.rmtree(client.api.home / "cache/embeddings")
    copied = cli("evaluate", folder, "--run", "lies", "--copy", "--json").json["table"]
    assert stored(client, "lies") == [True] * 3
    assert all(copied[name][:2] == table[name] for name in table if "stderr" not in name)


@pytest.mark.parametrize(("way", "first"), [("--in-place", 21), ("--copy", 31)])
def test_a_stale_file_is_never_scored_as_before_or_named(cli, tmp_path, suite, way, first):
    folder, run = write_dino_run(tmp_path / "run", [first, first + 1]), f"stale{first}"
    best = cli("evaluate", folder, "--run", run, way, *suite, "--json").json["recommended"]
    epoch, file = best["epoch"], folder / best["file"]
    assert f"Use epoch {epoch} ({file.name})." in cli("select", run).out
    original = file.read_bytes()

    replace_unseen(file, dino_checkpoint(epoch, seed=999))
    again = cli("evaluate", folder, "--run", run, status=1)
    assert f"already has other weights for epoch {epoch}" in again.err
    assert f"{file} has changed since it was read" in again.out
    assert f"Use epoch {epoch}.\n" in again.out
    assert ("To get its weights" in again.out) == (way == "--copy")
    assert ("has no copy of it" in again.out) == (way == "--in-place")
    other = cli("evaluate", file, "--run", f"{run}b", way, *suite, "--json").json
    assert other["recommended"]["weights"] != best["weights"]

    export, status = (
        ["export", run, "--epoch", epoch, "-o", tmp_path / "out"],
        2 * (way != "--copy"),
    )
    assert ("no longer has the weights" in cli(*export, status=status).err) == bool(status)
    file.unlink()
    assert f"{file} has been deleted or moved" in cli("select", run).out
    assert ("has gone" in cli(*export, status=status).err) == bool(status)
    file.write_bytes(original)  # another file by its times, with the same weights
    cli(*export)
    assert f"({file.name})" in cli("evaluate", folder, "--run", run).out


def test_a_job_never_scores_what_has_replaced_its_file(cli, client, tmp_path, tiles):
    folder = write_dino_run(tmp_path / "run", [41, 42])
    cli("evaluate", folder, "--run", "late", "--in-place", "--benchmark", f"a={tiles}")
    replace_unseen(folder / "checkpoint0040.pth", dino_checkpoint(41, seed=998))
    (folder / "checkpoint0041.pth").chmod(0o400)
    (run := client.run("late")).set_suite(tiles, rank_metrics=["rankme"])
    run.wait()
    assert [value is None for value in run.metrics()["rankme"]] == [True, False]
    [failed] = client.api.jobs(run.id, "failed")
    assert "checkpoint0040.pth no longer has the weights" in failed.error

    moved = folder.rename(tmp_path / "moved")
    torch.save(dino_checkpoint(41), moved / "checkpoint0040.pth")
    assert None not in cli("evaluate", moved, "--run", "late", "--json").json["table"]["rankme"]


def test_prune_lists_the_users_files_that_no_run_needs_and_leaves_them(cli, client, tmp_path):
    folder = write_dino_run(tmp_path / "run", range(51, 63))
    files = sorted(folder.iterdir())
    (link := tmp_path / "link").symlink_to(folder)
    for run, source in (("tidy", folder), ("needs", link / files[0].name)):
        found = scan.CheckpointScan(client.api, find_checkpoints([source]), Suite(), in_place=True)
        found.record(client.run(run).id, found.epochs())
        client.api.reconcile(client.run(run).id)
    for epoch in range(51, 63):
        score = 0.9 - (epoch - 59) ** 2 / 100
        client.run("tidy").log_checkpoint(epoch=epoch, metrics={"a_f1": score, "rankme": 9 * score})
    replace_unseen(files[1], dino_checkpoint(52, seed=997))
    plan = cli("prune", "tidy", "--yes", "--json").json
    assert plan["epochs"] == []
    assert plan["files"][:3] == [str(file) for file in files[2:5]]
    assert sorted(folder.iterdir()) == files


def test_a_large_copy_is_announced_before_it_is_made(cli, tmp_path, suite, monkeypatch):
    monkeypatch.setattr(scan, "LARGE_COPY_BYTES", 4 * 10**6)
    folder = write_dino_run(tmp_path / "run", [61, 62])
    assert "Copying" not in cli("evaluate", folder, *suite, "--in-place").err
    note = cli("evaluate", folder, "--copy").err
    assert "Copying 2 checkpoints, about 4.9 MB, into" in note
    assert "--in-place" in note
    assert "Copying" not in cli("evaluate", folder).err


def test_a_tile_replaced_by_one_of_its_size_and_time_is_packed_anew(cli, tmp_path):
    folder = write_class_folders(tmp_path / "bitmaps", suffix=".bmp")
    before = cli("dataset", "add", "before", folder, "--json").json["manifest"]["shards"]
    file = next(folder.glob("*/*.bmp"))
    status, state = file.stat(), fingerprint(file)
    write_tile(file, seed=123)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint(file)[:3] == state[:3]
    assert cli("dataset", "add", "after", folder, "--json").json["manifest"]["shards"] != before
