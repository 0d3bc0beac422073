"""With the trackers' own clients: TensorBoard's, MLflow on SQLite, and W&B offline."""

import json
import socket
import sys
from unittest.mock import create_autospec

import pytest

import histopick
from histopick.client import tracking
from histopick.trackers import trackers_at
from tests.notices import notices
from tests.processes import until
from tools.fixtures import miniatures as small

F1 = {100: 0.7, 200: 0.88, 300: 0.91, 400: 0.62}


@pytest.fixture(autouse=True)
def _local_trackers(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def evaluate(cli, tiles, tmp_path, request):
    """Each call adds checkpoints, which need not be later than the others."""

    def evaluate(tracker, *epochs):
        for epoch in epochs:
            small.saved(
                tmp_path / "run",
                small.dino_checkpoint(epoch) | {"step": 100 * epoch},
                f"{epoch}.pth",
            )
        flags = ["--run", request.node.name, f"--benchmark=c%rc={tiles}", "--log-to", tracker]
        return cli("evaluate", tmp_path / "run", *flags, "--json").json

    return evaluate


def test_tensorboard_is_read(cli, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for run, lead in (("lr1", 0), ("lr2", 0.08)):
        with SummaryWriter(tmp_path / "logs" / run) as writer:
            writer.add_text("notes", "no score")
            for step in range(0, 450, 10):
                writer.add_scalar("train/loss", 1 / (1 + step), step)
            for step, f1 in F1.items():
                writer.add_scalar("val/crc_f1", f1 + lead, step, new_style=bool(lead))
    [file] = (tmp_path / "logs/lr1").iterdir()
    file.write_bytes(file.read_bytes() + b"\x20\0\0")  # it is still being written
    for source in ("tensorboard:logs/lr1", "logs/lr1", file):
        found = cli("select", source, "--json").json
        assert (found["axis"], found["table"]["epoch"], found["table"]["val/crc_f1"]) == (
            "step",
            [*F1],
            [*F1.values()],
        )
    with SummaryWriter(tmp_path / "logs") as writer:
        writer.add_text("notes", "of the whole sweep")
    assert "Use step 300 of lr2." in cli("select", "logs").out
    assert "several runs (lr1, lr2)" in cli("metrics", "import", "tb", "logs", status=2).err
    cli("metrics", "import", "tb", "tensorboard:logs/lr1")
    assert cli("select", "tb", "--json").json["recommended"]["epoch"] == 300
    with SummaryWriter(tmp_path / "logs/lr2", purge_step=201) as writer:
        writer.add_scalar("val/crc_f1", 0.5, 250)
    assert cli("select", "logs/lr2", "--json").json["table"]["epoch"] == [100, 200, 250]
    assert "No such file" in cli("select", "tensorboard:nothing", status=2).err


def test_tensorboard_gets_late_scores_in_order_and_once(cli, evaluate, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    evaluate("tensorboard:logs", 5, 9)
    found = evaluate("tensorboard:logs", 1)
    before = {file: file.read_bytes() for file in tmp_path.glob("logs/*/*")}
    evaluate("tensorboard:logs")
    assert {file: file.read_bytes() for file in tmp_path.glob("logs/*/*")} == before
    events = EventAccumulator(str(*tmp_path.glob("logs/*"))).Reload()
    points = events.Scalars("histopick/c%rc_f1")
    assert [p.step for p in points] == [100, 500, 900]
    assert [p.value for p in points] == pytest.approx(found["table"]["c%rc_f1"])
    assert (
        events.Tensors("histopick/recommendation")[0]
        .tensor_proto.string_val[0]
        .startswith(b"Use epoch")
    )
    back = cli("select", "tensorboard:logs", "--json").json
    assert (back["table"]["epoch"], back["directions"]) == ([1, 5, 9], found["directions"])


def test_mlflow_both_ways(cli, evaluate):
    from mlflow import MlflowClient

    mlflow = MlflowClient()
    theirs, ours = (mlflow.create_run("0").info.run_id for _ in range(2))
    for step, f1 in [(300, 0.1), *F1.items()]:
        mlflow.log_metric(theirs, "crc_f1", f1, step=step)
    assert cli("select", f"mlflow:{theirs}", "--json").json["table"]["crc_f1"] == [*F1.values()]
    assert "could not be read" in cli("select", "mlflow:nothing", status=2).err

    for epochs in ([5, 9], [1], []):
        found = evaluate(f"mlflow:{ours}", *epochs)
    history = sorted(
        (m.step, m.value) for m in mlflow.get_metric_history(ours, "histopick/c_rc_f1")
    )
    assert history == [*zip([100, 500, 900], found["table"]["c%rc_f1"], strict=True)]
    mlflow.log_metric(ours, "val_acc", 0.5, step=500)
    assert cli("select", f"mlflow:{ours}", "--json").json["table"]["val_acc"] == [None, 0.5, None]
    assert mlflow.get_run(ours).data.tags["histopick/recommended_epoch"] == str(
        found["recommended"]["epoch"]
    )


def offline_records(folder):
    """A header of 7 bytes, and then LevelDB's log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-*/*.wandb")):
        data, place = file.read_bytes(), 7
        while place < len(data):
            length = int.from_bytes(data[place + 4 : place + 6], "little")
            yield Record.FromString(data[place + 7 : (place := place + 7 + length)])


def test_wandb_gets_late_scores_on_an_axis_of_their_own_and_once(evaluate, tmp_path, monkeypatch):
    import wandb

    for epochs in ([5, 9], [1], []):
        found = evaluate("wandb:lab/luad/abc", *epochs)
    wandb.teardown()
    records = [*offline_records(tmp_path)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    logged = sorted(
        (row["histopick/step"], row[name]) for row in rows if (name := "histopick/c%rc_f1") in row
    )
    assert logged == [*zip([100, 500, 900], found["table"]["c%rc_f1"], strict=True)]
    assert ("histopick/*", "histopick/step") in {
        (r.metric.glob_name, r.metric.step_metric) for r in records
    }
    assert "Use epoch" in str([r.summary for r in records])

    # Its service cannot be reached, so these rows go through stand-ins with its own signatures.
    api, run = create_autospec(wandb.Api), create_autospec(wandb.apis.public.Run, instance=True)
    api.return_value.run.return_value = run
    run.scan_history.return_value = [row | {"_step": n, "image": {}} for n, row in enumerate(rows)]
    monkeypatch.setattr(wandb, "Api", api)
    back = histopick.select("wandb:lab/luad/abc")
    assert (back.table["epoch"], back.table["c%rc_f1"]) == ([1, 5, 9], found["table"]["c%rc_f1"])


def test_scores_are_logged_while_the_sweep_goes_on(
    client, checkpoints, tiles, tmp_path, monkeypatch
):
    monkeypatch.setattr(tracking, "EVERY_SECONDS", 0.05)

    with tracking.mirrored(
        client.api, "live", trackers_at(["tensorboard:logs"], tmp_path, "live")
    ) as finish:
        selection = histopick.evaluate(
            checkpoints, "live", benchmarks={"crc": tiles}, client=client
        )
        until(lambda: any(tmp_path.glob("logs/*/events*")))
        assert finish(selection) == []
    assert histopick.select("tensorboard:logs").table["crc_f1"] == pytest.approx(
        selection.table["crc_f1"]
    )


def test_an_outage_fails_no_evaluation_but_a_mistake_is_told_first(
    cli, evaluate, checkpoints, monkeypatch
):
    monkeypatch.setattr(tracking, "LAST_WAIT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert "logged to mlflow:1: it does not answer" in evaluate("mlflow:1", 1)["warnings"][-1]
    assert "not_logged" in notices(evaluate("tensorboard:run/1.pth"))
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.delitem(sys.modules, "histopick.trackers.wandb", raising=False)
    for address, message in (("neptune:1", "is no tracker"), ("wandb:a/b/c", "its `wandb` extra")):
        assert message in cli("evaluate", checkpoints, "--log-to", address, status=2).err


def test_a_live_tensorboard_follows_late_and_abandoned_scores_of_two_runs(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
    from tensorboard.util.tensor_util import make_ndarray
    from torch.utils.tensorboard import SummaryWriter

    live, trainer, name = EventMultiplexer(), SummaryWriter(tmp_path), "histopick/crc_f1"
    a, b = (trackers_at([f"tensorboard:{tmp_path}"], tmp_path, n).popitem()[1] for n in "ab")

    def shown(run, tag=name):
        live.AddRunsFromDirectory(str(tmp_path)).Reload()
        return [(e.step, make_ndarray(e.tensor_proto).item()) for e in live.Tensors(run, tag)]

    b.write({(name, 1): 1.0}, {})
    for step, points in enumerate([{3: 0.5}, {1: 0.25, 3: 0.5, 5: 0.75}, {1: 0.25, 2: 0.125}]):
        a.write({(name, epoch): value for epoch, value in points.items()}, {})
        trainer.add_scalar("loss", 1, step)
        trainer.flush()
        assert shown("histopick-a") == [*points.items()]
        assert len(shown(".", "loss")) == step + 1
    assert shown("histopick-b") == [(1, 1.0)]
    assert histopick.select(f"tensorboard:{tmp_path}").run == "histopick-b"
