"""Public datasets, suites, the eva method and its leaderboard."""

import gzip
import hashlib
import io
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from torchvision.transforms import v2

import histopick
from histopick._utils.reporting import Reporter
from histopick.datasets import fetching, images, public
from histopick.datasets.splits import Partition
from histopick.errors import DiskFullError, HistopickError, InputError
from histopick.methods.eva import fit_heads
from histopick.schemas.settings import EvaSettings
from tests.integration.test_cohorts import tile
from tests.notices import notices
from tools.fixtures.miniatures import saved, timm_vit


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A mirror of one small dataset. Each request meets the next of `faults`."""
    for n in range(6):
        tile(tmp_path / "source" / "ab"[n % 2] / f"{n}.png", n, 0)
    content = (
        tmp_path / shutil.make_archive(tmp_path / "k", "zip", tmp_path / "source")
    ).read_bytes()
    file = public.File("k.zip", len(content), hashlib.md5(content).hexdigest())
    state = SimpleNamespace(content=content, faults=[], ranges=[], data=tmp_path / "data")
    state.dataset = replace(public.KATHER, files=(file,), counts={None: 6})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = state.faults.pop(0) if state.faults else None
            state.ranges.append(asked := self.headers["Range"])
            start = int(asked[6:-1]) if asked and fault != "whole" else 0
            body = {"page": b"<html>", "wrong": b"0" * 99}.get(fault, state.content[start:])
            self.send_response({"moved": 302, "gone": 404}.get(fault, 206 if start else 200))
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Type", "text/html" if fault == "page" else "application/zip")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:1000] if fault == "cut" else body)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("HISTOPICK_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(fetching, "FIRST_WAIT_SECONDS", 0)
    state.fetch = lambda *_: fetching.fetch(state.dataset, state.data, Reporter())
    yield state
    server.shutdown(), server.server_close()


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut", "cut"], [None, "bytes=1000-", "bytes=2000-"]),
        (["cut", "whole"], [None, "bytes=1000-"]),
        (["moved"], [None, None]),
    ],
)
def test_a_download_is_resumed_and_redirected(host, faults, ranges):
    host.faults = faults
    (host.data / "large").mkdir(parents=True), (host.data / "kather").symlink_to("large")
    assert (len([*host.fetch().glob("*/*.png")]), host.ranges) == (6, ranges)


@pytest.mark.parametrize(
    ("fault", "message"), [("page", "web page"), ("wrong", "checksum"), ("gone", "404")]
)
def test_a_bad_download_leaves_no_dataset_and_can_be_repeated(host, fault, message):
    host.faults = [fault]
    with pytest.raises(HistopickError, match=message):
        host.fetch()
    assert not (host.data / "kather").exists()
    assert host.fetch().is_dir()


def test_an_archive_without_a_checksum_is_checked_by_its_own_and_by_its_counts(host, tmp_path):
    with tarfile.open(fileobj=(plain := io.BytesIO()), mode="w") as tar:
        tar.add(tmp_path / "source", "top")
    whole = gzip.compress(plain.getvalue())
    host.dataset = replace(host.dataset, files=(public.File("k.tar.gz", 10**4),), counts={None: 7})
    for host.content, message in ((whole[:-4], "damaged"), (whole, "has 6 images")):
        with pytest.raises(HistopickError, match=message):
            host.fetch()
        assert not (host.data / "kather").exists()


def test_a_full_disk_is_seen_first_and_two_fetches_download_once(host, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(DiskFullError):
            host.fetch()
    with ThreadPoolExecutor(2) as pool:
        assert {*pool.map(host.fetch, "ab")} == {host.data / "kather"}
    assert host.ranges == [None]


@pytest.mark.parametrize("size", [(96, 96), (460, 700), (301, 225)])
def test_tiles_are_resized_as_by_evas_transform(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    expected = v2.Compose([v2.ToImage(), v2.Resize(224), v2.CenterCrop(224)])(pixels)
    assert np.array_equal(images.as_evas_tile(Image.fromarray(pixels)), expected.permute(1, 2, 0))


@pytest.mark.parametrize("classes", [2, 4])
def test_the_batched_heads_equal_a_plain_loop_for_each_seed(classes):
    labels = np.arange(90) % classes
    points = torch.randn(90, 6, generator=torch.Generator().manual_seed(0))
    points[:, 0] += torch.tensor(labels)
    points[:, -1] = 1
    none, train, tested = np.arange(0), np.arange(61), np.arange(61, 90)
    alike = [Partition([*"abcd"][:classes], labels, train, none, tested, [], s) for s in range(3)]
    found = fit_heads(points, alike, EvaSettings(batch=16, patience=4, learning_rate=0.02))
    for seed in range(3):
        random, logits = torch.Generator().manual_seed(seed), classes - (classes == 2)
        head = torch.empty(6, logits).uniform_(-(5**-0.5), 5**-0.5, generator=random)
        optimizer, history = torch.optim.AdamW([head.requires_grad_()], 0.02), []
        while len(history) < 5 or np.argmax([score for score, _ in history]) >= len(history) - 4:
            for rows in torch.randperm(61, generator=random).split(16):
                output, truth = points[rows] @ head, torch.tensor(labels)[rows]
                optimizer.zero_grad()
                if classes == 2:
                    torch.nn.BCEWithLogitsLoss()(output[:, 0], truth.float()).backward()
                else:
                    torch.nn.CrossEntropyLoss()(output, truth).backward()
                optimizer.step()
            output = (points[tested] @ head).detach()
            decided = output[:, 0] > 0 if classes == 2 else output.argmax(1)
            history.append(
                (balanced_accuracy_score(labels[tested], decided), head.detach().clone())
            )
        torch.testing.assert_close(found[seed], max(history, key=lambda each: each[0])[1])


def test_a_suite_names_what_is_missing_before_any_work(cli, tmp_path):
    command = ["evaluate", saved(tmp_path, timm_vit().state_dict()), "--data", tmp_path / "d"]
    said = cli(*command, "--suite", "eva", "--only", "crc,mhist,pcam", status=2).err
    assert f"dataset fetch crc patch_camelyon --data {tmp_path}/d" in said
    assert f"{tmp_path}/d/mhist" in said
    assert "the suite has" in cli(*command, "--suite=paper", "--only=breakhis", status=2).err
    assert len(cli("dataset", "fetch", "--json").json) == 10


def test_a_labs_suite_gives_each_benchmark_its_own_settings(tiles, tmp_path):
    (file := tmp_path / "lab.toml").write_text(
        '[benchmarks]\na = "tiles"\nb = {dataset = "tiles", settings = {epochs = 1, repeats = 1}}'
    )
    found = histopick.measure(timm_vit(), suite=file)
    plain = histopick.measure(
        timm_vit(), None, {"b": tiles}, config={"linear": {"epochs": 1, "repeats": 1}}
    )
    assert found["extra_a_ece"] != found["extra_b_ece"] == plain["extra_b_ece"]
    with pytest.raises(InputError, match="a TOML file"):
        histopick.measure(timm_vit(), suite="evo")


def test_only_a_whole_dataset_stands_among_the_published(cli, tmp_path, monkeypatch):
    for n in range(16):
        name = f"SOB_B_{('TA', 'F')[n % 2]}-14-{(2773, 1, 2, 3)[n // 4]}-40-{n:03}.png"
        tile(tmp_path / "breakhis/v1/40X" / name, n, 4 * (n % 2))
    model = saved(tmp_path, timm_vit().state_dict())
    command = ["evaluate", model, "--suite=eva", "--only=breakhis", "--data", tmp_path, "--json"]
    assert "leaderboard" not in notices(cli(*command, "--run=small").json)
    assert "whole datasets" in cli("compare", "small", "--published=eva", status=2).err

    alike = replace(public.BREAKHIS, counts={"train": 12, "test": 4}, side=16, classes=("F", "TA"))
    monkeypatch.setitem(public.DATASETS, "breakhis", alike)
    found = cli(*command, "--run=whole", f"--benchmark=breakhis={tmp_path / 'breakhis'}").json
    assert "of 16" in notices(found)["leaderboard"]
    flags = ["--published=eva", "-o", tmp_path / "board.svg", "--json"]
    rows = cli("compare", "whole", *flags).json["published"]["rows"]
    scores = {row["model"]: row["scores"]["breakhis"] for row in rows}
    assert (scores["UNI"], scores["whole"]) == (
        0.785,
        *found["table"]["breakhis_balanced_accuracy"],
    )
    assert "Virchow2" in (tmp_path / "board.svg").read_text()
