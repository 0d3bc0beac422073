"""The floor and the losses of a stored run, through the commands and the page."""

import io
import re

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

import histopick
from histopick.encoders import factories
from histopick.encoders.architecture import ModelSpec
from histopick.encoders.weights import EncoderWeights
from histopick_local import create_app
from histopick_store import access, gc
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from tests.notices import notices
from tools.fixtures.miniatures import timm_vit, write_dino_run, write_tile


def test_the_floor_is_scored_once_for_an_architecture_and_is_no_row(cli, client, tiles, tmp_path):
    def evaluate(name, *flags, **shape):
        folder = write_dino_run(tmp_path / name, [1], seed=len(name), **shape)
        return cli("evaluate", folder, "--run", name, f"--benchmark=crc={tiles}", "--json", *flags)

    def floor_jobs(name):
        return [job.state for job in client.api.jobs(client.run(name).id) if job.epoch is None]

    assert [job["epoch"] for job in evaluate("a", "--dry-run").json["jobs"]] == [1, None]
    first, second = evaluate("a").json, evaluate("bb", "--in-place").json
    assert (floor_jobs("a"), floor_jobs("bb"), first["table"]["epoch"]) == (["done"], [], [1])
    assert evaluate("a", "--dry-run").json["jobs"] == []
    gc.collect(Store(StoreSettings()), 0)
    floor = cli("explain", "a", "--json").json["benchmarks"]["crc_f1"]
    assert floor == first["explanation"]["benchmarks"]["crc_f1"]
    assert (
        floor["random_weights"] == second["explanation"]["benchmarks"]["crc_f1"]["random_weights"]
    )

    like = next((tmp_path / "a").glob("*.pth"))
    rows = cli("compare", "a", f"random:{like}", "--json").json["rows"]
    assert floor["random_weights"] == rows[-1]["scores"]["crc_f1"]["value"]
    assert not floor_jobs(rows[-1]["run"])
    # These checkpoints are themselves untrained.
    text = cli("select", "a").out
    assert floor["above_random"] is False
    assert text.index("random weights on any benchmark") < text.index("Use epoch 1")

    (config := tmp_path / "c.toml").write_text("floor = false")
    evaluate("ccc", "--in-place", "--config", config, depth=1)
    assert floor_jobs("ccc") == []
    (tmp_path / "ccc").rename(tmp_path / "moved")
    (run := client.run("ccc")).set_suite(config={"floor": True})
    run.wait()
    assert (floor_jobs("ccc"), "no_floor" in notices(run.select())) == (["failed"], True)
    cli("evaluate", tmp_path / "moved", "--run", "ccc")
    assert floor_jobs("ccc") == ["done"]


def test_a_logged_module_has_the_floor_of_the_model_that_it_is(client, tiles):
    def floor_jobs(name, model):
        (run := client.run(name)).set_suite(benchmarks={"crc": tiles})
        run.log_checkpoint(model, epoch=1)
        run.wait()
        return [job.state for job in client.api.jobs(run.id) if job.epoch is None]

    shape = {"embed_dim": 32, "depth": 1}
    assert floor_jobs("one head", timm_vit(num_heads=1, **shape)) == ["done"]
    assert floor_jobs("one head again", timm_vit(seed=1, num_heads=1, **shape)) == []
    assert floor_jobs("two heads", timm_vit(num_heads=2, **shape)) == ["done"]
    assert floor_jobs("our own", histopick.encoders.create("vit_tiny")) == ["done"]


def trained():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 16, 16), torch.nn.AdaptiveAvgPool2d(1))
    torch.nn.init.constant_(model[0].weight, 7)
    return model.append(torch.nn.Flatten())


def test_a_function_that_loads_trained_weights_still_gives_a_random_floor():
    factories.allow(f"py:{__name__}:trained")
    tensors = EncoderWeights.initialised(
        ModelSpec(kind="factory", name=f"py:{__name__}:trained")
    ).tensors
    assert tensors["0.weight"].abs().max() < 1


def test_a_class_that_was_lost_is_named_and_its_tiles_are_shown(cli, client, tmp_path):
    names, labels = ["fat", "<b>muscle", "stroma"], np.arange(240) % 3
    paths = [
        f"{names[label]}/{'abcdefghijklmnop'[n // 16]}{'abcdefghijklmnop'[n % 16]}.png"
        for n, label in enumerate(labels)
    ]
    for n, path in enumerate(paths):
        write_tile(tmp_path / "data" / path, np.roll([220, 40, 40], labels[n]), n, (8, 8))
    (tmp_path / "run").mkdir()
    for epoch in range(1, 5):
        features = np.eye(3)[labels] + np.random.default_rng(epoch).normal(0, 0.1, (240, 3))
        if epoch == 4:  # half of the muscle comes to look like fat
            features[1::6] += [1, -1, 0]
        np.savez(tmp_path / f"run/epoch{epoch}.npz", features=features, paths=paths)
    benchmarks = {"crc": tmp_path / "data"}
    selection = histopick.evaluate(
        tmp_path / "run", "lost", None, benchmarks, no_groups=True, client=client
    )
    sentence = f"Since epoch {selection.recommended.epoch}, crc loses most on <b>muscle."
    explained = cli("explain", "lost", "--json").json
    assert explained["changes"][0] == sentence
    assert explained["benchmarks"]["crc_f1"]["random_weights"] is None
    assert explained["losses"]["parts"][0]["change"] == pytest.approx(-0.5, abs=0.15)
    assert sentence in cli("explain", "lost").out
    assert sentence in repr(selection)
    cli("report", "lost", "-o", tmp_path / "report.html")
    assert "most on &lt;b&gt;muscle" in (report := (tmp_path / "report.html").read_text())
    assert "/items/" not in report

    owner = access.local_caller(Store(StoreSettings()))
    app = create_app(owner.store, lambda _: owner, ["registry", "selection", "dashboard"])
    page = (browser := TestClient(app)).get(f"/runs/{client.run('lost').id}").text
    links = re.findall(r'src="(/datasets/.*?)"', page)
    assert len(links) > 5
    for link in links:
        pixels = np.array(Image.open(io.BytesIO(browser.get(link).content)))
        assert pixels.mean(axis=(0, 1)).argmax() == 1, "muscle is green"
    assert browser.get(links[0].rpartition("/")[0] + "/240.jpg").status_code == 404

    for blob in client.api.home.glob("blobs/*/*/*"):
        blob.unlink()
    without = client.run("lost").select()
    assert without.recommended == selection.recommended
    assert "unread_losses" in notices(without)
    assert "could not be looked up" in browser.get(f"/runs/{client.run('lost').id}").text
