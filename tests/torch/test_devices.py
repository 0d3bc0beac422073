import threading
import time

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler, normalize

from histopick._utils import devices
from histopick._utils.prefetch import prefetched
from histopick.encoders import embedding
from histopick.errors import InputError
from histopick.evaluation.planning import resolve_suite
from histopick.methods import classifier
from histopick.methods.attention import Bags
from histopick.schemas.suites import Suite
from tools.fixtures.miniatures import write_images_and_masks
from tools.fixtures.tasks import packed

GB = 2**30


@pytest.mark.parametrize(
    ("asked", "gpus"),
    [
        ("all", ["4", "GPU-ab", "6"]),
        ("2, 0", ["6", "4"]),
        ("cuda:1", ["GPU-ab"]),
        ("last", ["6"]),
        ([1, 2], ["GPU-ab", "6"]),
        ("CPU,cpu", [None, None]),
    ],
)
def test_numbers_count_among_the_visible_gpus_and_share_the_cores(monkeypatch, asked, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab,6")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "_ask_torch", lambda *_: ("uuid", None))
    monkeypatch.setattr(devices, "cores", lambda: 12)
    threads = {"OMP_NUM_THREADS": str(12 // len(gpus))} if len(gpus) > 1 else {}
    found = [device.variables() for device in devices.usable_devices(asked)[0]]
    assert found == [{"CUDA_VISIBLE_DEVICES": gpu or ""} | threads for gpu in gpus]
    with pytest.raises(InputError, match="There is no GPU 3"):
        devices.usable_devices("3")


def test_a_driver_that_torch_cannot_use_is_told_of(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    device, problem = devices.default_device.__wrapped__()
    assert device.gpu is None
    assert problem.startswith("GPU 99 cannot be used (")
    assert "Traceback" not in problem


@pytest.mark.parametrize(
    ("free", "limit", "share"), [(79, "", 1), (30, "", 15 / 80), (30, 8 * GB, 0.1)]
)
def test_a_job_leaves_memory_to_a_trainer_and_the_cpu_pool_all(monkeypatch, free, limit, share):
    monkeypatch.setenv("HISTOPICK_GPU_MEMORY_BYTES", str(limit))
    monkeypatch.setattr(embedding, "_gpu_works", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GB, 80 * GB))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", (shares := []).append)
    assert [embedding.worker_device(pool).type for pool in ("cpu", "gpu")] == ["cpu", "cuda"]
    assert shares == [share]


def test_prefetching_keeps_the_order_and_stays_a_few_ahead():
    started, third = [], threading.Event()

    def make(number):
        started.append(number)
        third.set() if number == 2 else time.sleep(0.01 * (number == 0))
        return 1 / (9 - number)

    with prefetched((lambda n=n: make(n) for n in range(50)), threads=2) as results:
        assert next(results) == 1 / 9
        assert third.wait(10)
        assert sorted(started) == [0, 1, 2]
        assert [next(results) for _ in range(8)] == [1 / n for n in range(8, 0, -1)]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_knn_votes_as_scikit_learn_does(monkeypatch):
    monkeypatch.setattr(classifier, "BLOCK_VALUES", 50_000)
    random = np.random.default_rng(0)
    labels = random.integers(5, size=900)
    train = (random.normal(size=(900, 24)) + labels[:, None] * 0.2).astype(np.float32)
    test = np.vstack([random.normal(0.4, size=(400, 24)).astype(np.float32), train[:20]])
    voters = KNeighborsClassifier(20, weights="distance").fit(normalize(train), labels)
    found = classifier.knn_labels(train, labels, test, embedding.CPU)
    np.testing.assert_array_equal(found, voters.predict(normalize(test)))


def test_bags_are_standardised_as_their_tiles_together_would_be():
    random = np.random.default_rng(0)
    features = [random.normal(n, 1 + n, (5 + 9 * n, 4)).astype(np.float16) for n in range(5)]
    for bag in features:
        bag[:, 0] = 0.3
    scaler = StandardScaler().fit(np.vstack(features[1:]).astype(float))
    found = Bags(features, embedding.CPU).mean_and_std(range(1, 5))
    np.testing.assert_allclose(found, [scaler.mean_, scaler.scale_], rtol=1e-6)


def test_only_the_papers_decoder_in_a_reduced_run_has_a_new_protocol(tmp_path):
    manifests = {"d": packed(write_images_and_masks(tmp_path / "d"), tmp_path).manifest}

    def is_new(pool, **nuclei):
        suite = Suite(benchmarks={"n": "d"}, config={"nuclei": nuclei})
        [evaluation] = resolve_suite(suite, manifests, pool).evaluations
        return "mixed_precision" in evaluation.protocol.settings

    assert is_new("gpu")
    assert not is_new("gpu", mixed_precision=False)
    assert not is_new("gpu", decoder="light")
    assert not is_new("cpu")


def test_training_sees_its_new_weights_within_a_callers_autocast():
    layer, outputs = torch.nn.Linear(2, 1), []
    with torch.autocast("cpu", enabled=False):
        for _ in range(2):
            with embedding.autocast(embedding.CPU, torch.bfloat16):
                outputs.append(layer(torch.ones(2)).item())
            layer.bias.data += 1
    assert outputs[1] == pytest.approx(outputs[0] + 1, abs=0.02)
