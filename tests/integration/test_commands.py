import os
import shutil

import numpy as np
import pytest
import torch

import histopick
from tools.fixtures.miniatures import (
    SMALL_SAMPLES,
    dino_checkpoint,
    timm_vit,
    write_class_folders,
    write_dino_run,
)


def new_jobs(cli, run, after=0):
    jobs = cli("job", "list", "--run", run, "--json").json
    jobs = [job for job in jobs if job["epoch"] is not None]  # without the floor's
    return [(job["epoch"], job["evaluations"], job["attempt"]) for job in jobs[after:]]


def test_the_main_job(cli, checkpoints, suite, tmp_path):
    shutil.copy(checkpoints / "checkpoint0008.pth", checkpoints / "checkpoint.pth")
    (checkpoints / "log.txt").write_text('{"train_loss": 4.5, "epoch": 4}\n')
    command = ["evaluate", checkpoints, "--run", "main [b]", *suite]
    plan = cli(*command, "--dry-run", "--json").json
    assert [(job["epoch"], job["forward_passes"]) for job in plan["jobs"]] == [
        (1, 69),
        (5, 69),
        (9, 69),
        (None, 45),
    ]
    assert plan["disk_bytes"] > 45 * 224 * 224 * 3
    assert "main [b]" not in cli("run", "list").out

    selection = cli(*command, "--json").json
    pick = selection["picks"]["all_round"]
    assert pick["file"] == f"checkpoint{pick['epoch'] - 1:04}.pth"
    assert (selection["table"]["epoch"], selection["table"]["loss"]) == (
        [1, 5, 9],
        [None, 4.5, None],
    )
    text = cli("select", "main [b]").out
    assert "Run main [b], 3 checkpoints, paper profile" in text
    assert f"{pick['scores']['crc_f1']:#.4g} ({pick['gain']['crc_f1']:+.4f})" in text
    assert "Use epoch {epoch} ({file}).".format(**selection["recommended"]) in text

    (tmp_path / "export.csv").write_text(cli("metrics", "export", "main [b]").out)
    from_file = cli("select", tmp_path / "export.csv", "--json").json
    assert from_file["table"] == selection["table"]
    assert from_file["picks"]["all_round"] == pick | dict.fromkeys(["file", "weights"])

    assert cli(*command, "--dry-run").out == "Nothing to compute.\n"
    assert cli(*command, "--json").json["picks"] == selection["picks"]
    assert new_jobs(cli, "main [b]", after=3) == []
    write_dino_run(checkpoints, [13])
    cli("evaluate", checkpoints, "--run", "main [b]")
    assert new_jobs(cli, "main [b]", after=3) == [(13, ["rankme", "lidar", "alpha_req", "crc"], 1)]
    cli(*command, "--benchmark", f"bach:linear={write_class_folders(tmp_path / 'bach', seed=1)}")
    assert new_jobs(cli, "main [b]", after=4) == [(epoch, ["bach"], 1) for epoch in (13, 1, 5, 9)]
    assert "5 of 5" in cli("run", "show", "main [b]").out


def test_bad_checkpoints_do_not_end_the_sweep(cli, checkpoints, suite):
    write_dino_run(checkpoints, [13])
    os.truncate(checkpoints / "checkpoint0012.pth", 5000)
    broken = {
        name: dino_checkpoint(epoch) for epoch, name in enumerate(["code", "missing", "nan"], 20)
    }
    broken["code"]["args"] = os.system
    del broken["missing"]["student"]["module.backbone.norm.bias"]
    broken["nan"]["student"]["module.backbone.norm.bias"][0] = torch.nan
    broken["twin"] = dino_checkpoint(5, seed=77)
    for name, content in broken.items():
        torch.save(content, checkpoints / f"{name}.pth")

    output = cli("evaluate", checkpoints, *suite, "--json", status=1)
    assert output.json["table"]["epoch"] == [1, 5, 9, 20]  # what would run code is skipped
    assert output.json["picks"]["all_round"]
    for message in [
        "checkpoint0012.pth: it is truncated",
        "missing.pth: its student lacks the tensor norm.bias",
        "nan.pth: its student's norm.bias holds NaN",
        "checkpoint0004.pth are both epoch 5",
    ]:
        assert message in output.err
    assert "truncated" in cli("evaluate", checkpoints / "checkpoint0012.pth", *suite, status=2).err


def test_bad_data_is_refused_before_any_work(cli, checkpoints, tiles, tmp_path):
    def refusal(*flags, data=tiles):
        flags = ["--tiles", tiles, "--benchmark", f"crc={data}", *flags]
        return cli("evaluate", checkpoints, "--run", "refused", *flags, status=2).err

    (tmp_path / "empty").mkdir()
    (tmp_path / "typo.toml").write_text("[linear]\nepoks = 3\n")
    lonely = write_class_folders(tmp_path / "lonely", {"common": 5, "rare": 1})
    assert "empty holds no images" in refusal("--tiles", tmp_path / "empty")
    assert "empty holds no images" in refusal(data=tmp_path / "empty")
    assert "neither a path nor a dataset" in refusal(data="nowhere")
    assert "has no labels" in refusal(data=tiles / "fat")
    assert "'rare' has only one tile" in refusal(data=lonely)
    assert "typo.toml: linear.epoks" in refusal("--config", tmp_path / "typo.toml")
    assert "absent.toml: No such file" in refusal("--config", tmp_path / "absent.toml")
    assert "NAME=DATA" in refusal("--benchmark", "crc")
    assert "no rank metric" in refusal("--rank-metrics", "rankme,entropy")
    assert "matches no file" in refusal("--group-regex", "slide")
    cli("dataset", "add", "at 40x", tiles, "--mpp", 0.25)
    assert "no benchmark at 0.5 µm/px" in refusal("--mpp", 0.5, data="at 40x")
    assert "no benchmark" in cli("evaluate", checkpoints, "--tiles", tiles, status=2).err
    (tiles / "fat" / "bad.png").write_text("")
    assert "bad.png is not a readable image" in refusal()
    assert "refused" not in cli("run", "list").out


def test_one_model_is_scored_without_rank_tiles(cli, tiles, tmp_path):
    torch.save(dino_checkpoint(1)["teacher"], tmp_path / "model.pth")
    (folder := tmp_path / "plain").mkdir()
    model = (tmp_path / "model.pth").rename(folder / "model.pth")
    flags = ["--benchmark", f"crc={tiles}", "--group-regex", r"patient\d", "--json"]
    selection = cli("evaluate", model, *flags).json
    assert selection["table"]["epoch"] == [0]
    assert selection["table"]["crc_f1"][0] > 0.5
    assert not any("split by tile" in warning for warning in selection["warnings"])


def test_datasets_by_name(cli, checkpoints, tiles, tmp_path):
    (tiles / "fat" / "bad.png").write_text("")
    added = cli("dataset", "add", "mine", tiles, "--skip-corrupt", "--mpp", 0.5, "--json")
    assert "skipped as corrupt: fat/bad.png" in added.err
    assert added.json["manifest"]["classes"] == {"fat": 15, "stroma": 15, "tumour": 15}
    assert "mine" in cli("dataset", "list").out
    assert "stroma" in cli("dataset", "show", "mine").out

    file = checkpoints / "checkpoint0000.pth"
    cli("embed", file, "mine", "-o", tmp_path / "packed.npz")
    cli("embed", file, tiles, "-o", tmp_path / "loose.npz", "--skip-corrupt")
    packed, loose = np.load(tmp_path / "packed.npz"), np.load(tmp_path / "loose.npz")
    assert packed["paths"].tolist() == loose["paths"].tolist() == sorted(packed["paths"])
    np.testing.assert_allclose(packed["features"], loose["features"], atol=1e-5)

    cli("dataset", "add", "sample", tiles, "--max-tiles", 9, "--skip-corrupt")
    assert "holds for evaluation" in cli("embed", file, "sample", "-o", tmp_path / "s.npz").err

    flags = ["--tiles", "mine", "--benchmark", "b=mine", "--rank-metrics", "RankMe", "--json"]
    table = cli("evaluate", file, "--run", "named", *flags).json["table"]
    assert table["rankme"] == [pytest.approx(histopick.rank.rankme(loose["features"]))]
    assert "used by named" in cli("dataset", "delete", "mine", status=2).err
    cli("run", "delete", "named")
    cli("dataset", "delete", "mine")
    assert "no dataset named mine" in cli("dataset", "show", "mine", status=2).err


def test_imported_metrics(cli, checkpoints, suite, tmp_path):
    table = tmp_path / "theirs.csv"
    table.write_text("Epoch;Nuclei;RankMe\n0;0,5;10\n4;0,7;30\n8;0,6;20\n")
    cli("metrics", "import", "bare", table, "--segmentation", "nuclei")
    assert cli("select", "bare", "--json").json["picks"]["segmentation"]["epoch"] == 4
    cli("run", "rewind", "bare", "--to", 3, "--yes")
    assert (
        cli("metrics", "export", "bare").out == "epoch,Nuclei [segmentation],RankMe\n0,0.5,10.0\n"
    )

    cli("evaluate", checkpoints, "--run", "joined", *suite)
    assert "--epoch-offset 1" in cli("metrics", "import", "joined", table, status=2).err
    assert (
        "rankme"
        in cli("metrics", "import", "joined", table, "--epoch-offset", 1, status=2).err.lower()
    )
    table.write_text("epoch,monuseg_aji\n0,0.5\n1,0.9\n4,0.7\n")
    assert "--skip-unmatched" in cli("metrics", "import", "joined", table, status=2).err
    cli("metrics", "import", "joined", table, "--epoch-offset", 1, "--skip-unmatched")
    table.write_text("file,monuseg_aji\ndeleted.pth,0.1\ncheckpoint0008.pth,0.6\n")
    assert "--skip-unmatched" in cli("metrics", "import", "joined", table, status=2).err
    cli("metrics", "import", "joined", table, "--skip-unmatched")
    selection = cli("select", "joined", "--json").json
    assert selection["table"]["monuseg_aji"] == [0.5, 0.7, 0.6]
    assert all(selection["picks"].values())


def test_a_running_job_is_cancelled_and_retried(cli, client, checkpoints, tiles):
    run = client.run("cancelled")
    run.set_suite(tiles, config={"lidar": {"views": 60}}, rank_metrics=["lidar"])
    run.log_checkpoint(checkpoints / "checkpoint0000.pth")
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.5)
    (job,) = cli("job", "list", "--run", "cancelled", "--state", "running", "--json").json
    cli("job", "cancel", job["id"])
    run.wait()
    assert run.metrics()["lidar"] == [None]
    assert cli("job", "retry", job["id"], "--json").json["state"] == "done"
    assert "Cancelled." in cli("job", "logs", job["id"]).out
    assert run.metrics()["lidar"][0] > 1


def test_the_python_interface(client, checkpoints, tiles):
    run = client.run("python")
    run.set_suite(tiles=tiles, benchmarks={"crc": tiles}, config=SMALL_SAMPLES)
    run.log_checkpoint(checkpoints / "checkpoint0000.pth", epoch=96, loss=torch.tensor(4.5))
    run.log_checkpoint(checkpoints / "checkpoint0004.pth", loss=float("nan"))
    run.wait()
    with histopick.Client() as second:
        assert second.run("python").metrics()["loss"] == [None, 4.5]
    assert run.select().picks["all_round"].epoch in (5, 96)
    with pytest.raises(histopick.InputError, match="other weights for epoch 96"):
        run.log_checkpoint(checkpoints / "checkpoint0008.pth", epoch=96)


def test_a_logged_file_brings_its_own_loss(client, tmp_path):
    torch.save(dino_checkpoint(1) | {"loss": 2.5}, file := tmp_path / "own.pth")
    (run := client.run("own loss")).log_checkpoint(file)
    assert run.metrics()["loss"] == [2.5]


def test_a_new_config_names_what_the_run_keeps(cli, checkpoints, suite, tmp_path):
    (tmp_path / "fewer.toml").write_text("[lidar]\nviews = 3\n")
    command = ["evaluate", checkpoints / "checkpoint0000.pth", "--run", "reconfigured"]
    cli(*command, *suite)
    plan = cli(*command, "--config", tmp_path / "fewer.toml", "--dry-run")
    assert "keeps its lidar.tiles, repeats from" in plan.err


def test_names_cannot_drive_the_terminal(cli, tmp_path):
    (tmp_path / "t.csv").write_text("epoch,rankme,[red]\x1b[2J f1\n1,1,0.5\n2,2,0.6\n")
    assert "[red]?[2J f1" in cli("select", tmp_path / "t.csv").out


def test_files_of_another_model_are_refused_and_a_guessed_epoch_is_told(cli, suite, tmp_path):
    (folder := tmp_path / "mixed").mkdir()
    for name, depth in {"a_1_7.pth": 2, "a_2_8.pth": 2, "b_9.pth": 1}.items():
        torch.save(timm_vit(seed=ord(name[2]), depth=depth).state_dict(), folder / name)
    plan = cli("evaluate", folder, *suite, "--dry-run", "--json", status=1)
    assert [job["epoch"] for job in plan.json["jobs"]] == [7, 8, None]
    assert "b_9.pth is a ViT 64 wide and 1 deep" in plan.err
    assert plan.err.count("is taken as epoch") == 1


def test_benchmarks_that_tie_everywhere_say_so(cli, tmp_path):
    (tmp_path / "t.csv").write_text("epoch,rankme,f1\n1,1,1\n2,2,1\n")
    assert "apart. Add a harder one." in cli("select", tmp_path / "t.csv").out


@pytest.mark.filterwarnings("error")
def test_a_loss_may_be_logged_with_its_gradient(client):
    (run := client.run("r")).log_checkpoint(epoch=1, loss=torch.ones((), requires_grad=True) * 2)
    assert run.metrics()["loss"] == [2]


def test_unknown_things(cli, client, tiles):
    client.run("exp1-4e2d1c")
    assert "Did you mean exp1-4e2d1c?" in cli("select", "exp1", status=2).err
    assert "no checkpoint yet" in cli("select", "exp1-4e2d1c", status=2).err
    assert "comes recommended" in cli("embed", "r@best", tiles, "-o", "x.npz", status=2).err
    assert "no file. There is no run named nothing" in cli("select", "nothing", status=2).err
    assert "No such file" in cli("select", "./nothing.csv", status=2).err
    assert "no run named nothing" in cli("metrics", "export", "nothing", status=2).err
    assert "Job 999 does not exist" in cli("job", "logs", 999, status=2).err


def test_an_overwritten_file_is_not_named_and_its_weights_can_be_fetched(cli, suite, tmp_path):
    for epoch in (5, 13):
        torch.save(dino_checkpoint(epoch), file := tmp_path / "checkpoint.pth")
        cli("evaluate", file, "--run", "live", *suite)
    epochs = cli("run", "show", "live", "--json").json["epochs"]
    assert [epoch["file"] and epoch["file"][-14:] for epoch in epochs] == [None, "checkpoint.pth"]
    cli("run", "download", "live", "--epoch", 5, "-o", tmp_path)
    weights = histopick.encoders.load(tmp_path / "epoch5.safetensors").state_dict()["norm.bias"]
    assert weights.equal(dino_checkpoint(5)["student"]["module.backbone.norm.bias"])
    assert np.bincount(np.load(tmp_path / "epoch5-crc-samples.npz")["repeat"]).tolist() == [9] * 2
    assert "must end in .npz" in cli("embed", file, tmp_path, "-o", file, status=2).err
