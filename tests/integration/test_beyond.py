import numpy as np
import torch

from histopick.schemas.selections import Advice
from histopick.workflows import watching
from histopick.workflows.watching import Watcher
from histopick_cli import direct_training
from tools.fixtures.miniatures import TINY_TRAINING, dino_checkpoint, write_dino_run, write_toml


def test_a_watched_folder_with_a_half_written_file_an_overwritten_one_and_a_restart(
    client, tmp_path
):
    run, folder = client.run("watched"), tmp_path / "run"
    folder.mkdir()
    watcher = Watcher(client.api, run.id, [str(folder)])

    def files():
        watcher.poll(), watcher.poll()
        return {checkpoint.epoch: checkpoint.file for checkpoint in client.api.checkpoints(run.id)}

    assert files() == {}
    write_dino_run(folder, [1, 5])
    whole = (file := folder / "checkpoint0004.pth").read_bytes()
    file.write_bytes(whole[:5000])
    assert files() == {1: "checkpoint0000.pth"}
    assert "still being written" in watcher.problems[file]
    file.write_bytes(whole)
    for epoch in (5, 6, 7):
        torch.save(dino_checkpoint(epoch), folder / "checkpoint.pth")
        known = files()
    assert known == {1: "checkpoint0000.pth", 5: "checkpoint0004.pth", 6: None, 7: "checkpoint.pth"}

    torch.save(dino_checkpoint(1, seed=7), side := folder / "best_ema.pth")
    assert files() == known
    assert "already has other weights" in watcher.problems[side]
    side.unlink()

    old = client.api.checkpoints(run.id)[1].weights
    torch.save(dino_checkpoint(5, seed=99), file)
    assert (list(files()), watcher.problems) == ([1, 5], {})
    assert client.api.checkpoints(run.id)[1].weights != old


def test_another_runs_folder_is_not_taken_for_a_restart(client, tmp_path):
    run = client.run("two folders")
    first = Watcher(client.api, run.id, [str(write_dino_run(tmp_path / "a", [1, 5]))])
    first.poll(), first.poll()
    before = client.api.checkpoints(run.id)
    (other := tmp_path / "b").mkdir()
    torch.save(dino_checkpoint(1, seed=99), file := other / "checkpoint0000.pth")
    second = Watcher(client.api, run.id, [str(other)])
    second.poll(), second.poll()
    assert "run rewind" in second.problems[file]
    assert (len(before), client.api.checkpoints(run.id)) == (2, before)


def test_watch_then_use_export_and_prune_the_pick(cli, client, tmp_path, tiles, monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.05)
    folder = write_dino_run(tmp_path / "run", range(1, 13))
    command = ["evaluate", folder, "--run", "r", "--tiles", tiles, "--rank-metrics", "rankme"]
    command += [
        "--branch",
        "teacher",
        "--config",
        write_toml(tmp_path / "c.toml", encoder={"heads": 2}),
    ]
    f1 = [0.9 - abs(epoch - 4) ** 2 / 100 + epoch % 2 / 1e4 for epoch in range(1, 13)]
    for epoch, score in enumerate(f1, start=1):
        client.run("r").log_checkpoint(epoch=epoch, metrics={"f1": score})
    assert "--budget 0" in cli(*command, "--watch", "--budget", 3, status=2).err
    selection = cli(*command, "--watch", "--idle", 0, "--json").json
    pick = selection["picks"]["all_round"]
    assert "chosen again" in cli("select", "r", "--smooth").out

    assert "replaced" not in cli("export", "r", "-o", tmp_path / "other").err
    cli("export", "r", "--pick=all_round", "-o", tmp_path / "model")
    assert f"# r, epoch {pick['epoch']}" in (tmp_path / "model/README.md").read_text()
    other = 1 + (pick["epoch"] == 1)
    assert "replaced" in cli("export", "r", "--epoch", other, "-o", tmp_path / "other").err
    assert "recommended pick is epoch 4" in (tmp_path / "other/README.md").read_text()
    cli("embed", tmp_path / "other", tiles, "-o", tmp_path / "a.npz")
    cli("embed", f"r@{other}", tiles, "-o", tmp_path / "b.npz")
    exported, stored = (np.load(tmp_path / f"{name}.npz")["features"] for name in "ab")
    np.testing.assert_allclose(exported, stored, atol=1e-5)
    features = []
    (folder / "config.json").write_text('{"architecture": "", "model_args": {"num_heads": 2}}')
    own = [folder / pick["file"], "--branch", "teacher"]
    for source in (own, ["r@all_round"], [tmp_path / "model"]):
        cli("embed", *source, tiles, "-o", tmp_path / "f.npz")
        features.append(np.load(tmp_path / "f.npz")["features"])
    np.testing.assert_allclose(features[1:], [features[0]] * 2, atol=1e-5)
    assert "config.json of its own" in cli("export", "r", "-o", folder, status=2).err
    (folder / "config.json").unlink()
    assert (
        "no segmentation pick" in cli("embed", "r@segmentation", tiles, "-o", "x.npz", status=2).err
    )

    assert "--yes" in cli("prune", "r", status=2).err
    pruned = cli("prune", "r", "--yes", "--json").json["epochs"]
    assert pruned
    assert not {*pruned} & {12, *pick["confidence"]["tied"]}
    assert len(list(folder.iterdir())) == 12
    assert cli(*command, "--json").json["table"] == selection["table"]
    cli(*command, "--watch", "--idle", 0)
    assert [c.epoch for c in client.api.checkpoints(client.run("r").id) if c.pruned] == pruned


def test_training_obeys_advice(cli, client, tmp_path, tiles, monkeypatch):
    answers = iter([None, Advice(stop=False, reason=""), Advice(stop=True, reason="it peaked")])
    monkeypatch.setattr(direct_training._ClientHost, "advice", lambda _: next(answers))
    settings = TINY_TRAINING | {"epochs": 9, "save_every": 2, "stop_on_advice": True}
    flags = [
        "--tiles",
        tiles,
        "--rank-metrics",
        "rankme",
        "--config",
        write_toml(tmp_path / "c.toml", train=settings),
    ]
    assert "Stopping on advice: it peaked" in cli("train", "--run", "advised", *flags).err
    assert cli("train", "--run", "advised", *flags, "--json").json["table"]["epoch"] == [2, 3]
