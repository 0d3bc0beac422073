"""When a file, a device or a job fails, the page names the cause, and its remedy works."""

import os
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load
from sqlalchemy import update

import histopick
from histopick._utils.devices import default_device
from histopick.client.api import Api
from histopick_store.models import Job
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from histopick_worker import child
from tools.fixtures.miniatures import (
    IMAGES,
    assert_same,
    dino_checkpoint,
    tissue_on_glass,
    write_class_folders,
    write_dino_run,
    write_slide,
    write_toml,
)


@pytest.fixture
def scored(cli, client, tiles, tmp_path, request):
    def scored(*flags, status=0, epochs=(1,), floor=False, **config):
        folder = tmp_path / "run"
        folder.exists() or write_dino_run(folder, epochs)
        settings = write_toml(tmp_path / "c.toml", repeats=1, floor=floor, **config)
        command = ["evaluate", folder, "--run", request.node.name, f"--benchmark=crc={tiles}"]
        cli(*command, "--config", settings, *flags, status=status)
        return client.run(request.node.name), sorted(folder.iterdir())

    return scored


def test_a_file_in_place_is_available_while_it_holds_its_weights(scored, visit, tmp_path):
    def is_offered():
        pages = (browser.get(path).text for path in (f"/runs/{run.id}", route))
        [offered] = {">Download" in page for page in pages}
        assert offered == browser.get(f"/v1{route}/encoder").is_success
        return offered

    (run, [file]), browser = scored("--in-place"), visit()
    route, before = f"/runs/{run.id}/checkpoints/1", file.stat()
    file.chmod(0o440)
    assert (is_offered(), run.select().recommended.file) == (True, file.name)
    file.rename(tmp_path / "away")
    assert not is_offered()
    refusal = browser.get(f"/v1{route}/encoder")
    assert (refusal.headers["content-type"][:9], "evaluate it where" in refusal.text) == (
        "text/html",
        True,
    )
    (tmp_path / "away").rename(file)
    assert is_offered()
    file.chmod(0o640)
    torch.save(dino_checkpoint(1, seed=7), file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (file.stat().st_size, is_offered()) == (before.st_size, False)


def test_a_download_is_the_scored_encoder_alone(scored, visit, tmp_path):
    run, [file] = scored()
    content = visit().get(f"/v1/runs/{run.id}/checkpoints/1/encoder").content
    assert {tuple(key.split(".")[:2]) for key in load(content)} == {("student", "encoder")}
    (own := tmp_path / "own.safetensors").write_bytes(content)
    assert_same(histopick.encoders.load(own)(IMAGES), histopick.encoders.load(file)(IMAGES), 0)


def test_a_lost_shard_is_named_and_adding_its_dataset_again_mends_it(cli, visit, tiles):
    dataset, browser = cli("dataset", "add", "holed", tiles, "--json").json, visit()
    shard = dataset["manifest"]["shards"][0]["digest"]
    next(Path(os.environ["HISTOPICK_HOME"]).glob(f"blobs/*/*/{shard}")).unlink()
    paths = [f"/datasets/{dataset['id']}", f"/v1/datasets/{dataset['id']}/blobs/{shard}"]
    for path in paths:
        assert "Add its dataset" in browser.get(path).text
    cli("dataset", "add", "holed", tiles)
    assert [browser.get(path).status_code for path in paths] == [200, 200]


@pytest.mark.skipif(bool(default_device()[0].gpu), reason="this machine has a GPU")
def test_a_home_with_no_gpu_gives_advice_that_works_and_a_run_is_cancelled_whole(
    scored, cli, client, visit
):
    (run, _), browser = scored(pool="gpu", epochs=(1, 2), floor=True, status=1), visit()
    for path in (f"/runs/{run.id}", f"/jobs?run={run.id}"):
        page = browser.get(path).text
        assert ("with pool = &#34;cpu&#34;" in page, "histopick worker" in page) == (True, False)
    jobs = sorted(client.api.jobs(run.id), key=lambda job: job.id)
    assert [job.epoch is None for job in jobs] == [False, False, True], "the floor is queued too"
    assert "Cancelled 3 jobs" in cli("job", "cancel", "--run", run.name).out
    assert browser.post(f"/runs/{run.id}/jobs/retry").text.count('badge queued"') == 3
    assert browser.post(f"/runs/{run.id}/jobs/cancel").text.count('badge cancelled"') == 3
    assert visit("reader").post(f"/runs/{run.id}/jobs/retry").status_code == 403
    scored(pool="cpu")
    assert None not in run.metrics()["crc_f1"]


def test_diverged_weights_are_explained_on_the_runs_page(scored, cli, visit, tmp_path):
    diverged = dino_checkpoint(2)
    for tensor in diverged["student"].values():
        tensor.mul_(1e20)
    torch.save(diverged, write_dino_run(tmp_path / "run", [1]) / "later.pth")
    run, _ = scored(status=1)
    assert "histopick run rewind" in visit().get(f"/runs/{run.id}").text
    (tmp_path / "run/later.pth").unlink()
    cli("run", "rewind", run.name, "--to=1", "--yes")
    assert "Unfinished" not in visit().get(f"/runs/{scored()[0].id}").text


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_memory_has_a_remedy(allocate, monkeypatch):
    monkeypatch.setattr(child, "_imported", lambda _: lambda _: allocate(2**60))
    attempt = Mock(transaction=lambda: nullcontext((None, Mock(kind="evaluate"))))
    assert "--profile quick" in child.run(attempt).error


def test_a_pruned_checkpoint_says_why_it_lacks_a_score(scored, cli, client, visit, tmp_path):
    run, _ = scored(epochs=range(1, 4))
    run.log_checkpoint(epoch=3, metrics={"own_f1": 1})
    for epoch in (1, 2):
        run.log_checkpoint(epoch=epoch, metrics={"own_f1": 0})
    run.metrics()
    cli("prune", run.name, "--yes")
    run.set_suite(benchmarks={"new": write_class_folders(tmp_path / "new", seed=1)})
    run.wait()
    assert "(pruned)" in cli("select", run.name).out
    assert "Not fully scored: epoch 1" in visit().get(f"/runs/{run.id}").text
    assert "were pruned first" in visit().get(f"/runs/{run.id}/checkpoints/1").text


def test_a_cancelled_tiling_that_is_retried_gives_its_dataset(
    cli, client, visit, tmp_path, monkeypatch
):
    def cancelled_first(api, job, show):
        if job.title.endswith("1.tiff") and not cancelled:
            with Store(StoreSettings()).transaction() as db:
                db.execute(update(Job).filter_by(id=job.id).values(state="cancelled"))
            cancelled.append(job.id)
        return wait_for(api, job, show)

    (folder := tmp_path / "slides").mkdir()
    for seed in range(3):
        write_slide(folder / f"{seed}.tiff", tissue_on_glass(seed))
    cancelled, wait_for = [], Api.wait_for
    monkeypatch.setattr(Api, "wait_for", cancelled_first)
    assert "late is made once" in cli("tile", folder, "--dataset=late", "--mpp=0.5", status=2).err
    assert client.api.datasets("late") == []
    visit().post(f"/jobs/{cancelled[0]}/retry")
    assert client.api.wait_for(client.api.job(cancelled[0]), lambda _: None).state == "done"
    whole = cli("tile", folder, "--dataset=whole", "--mpp=0.5", "--json").json["dataset"][
        "manifest"
    ]
    assert client.api.dataset("late").manifest.model_dump(mode="json") == whole

    one = cli("tile", folder / "0.tiff", "--dataset=one", "--mpp=0.5", "--json").json
    said = f"{one['slides'][0]['tiles']} tiles to train on, and none held out"
    assert said in visit().get(f"/datasets/{one['dataset']['id']}").text
