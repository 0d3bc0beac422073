"""With no flag, the answer is right, and nothing is lost."""

import json
import stat
from pathlib import Path

import httpx2
import pytest
import timm
import torch
from safetensors.torch import load_file

import histopick
from histopick.client.api import Api
from histopick.client.run import Run
from tests.notices import notices
from tests.processes import finish, start
from tools.fixtures import miniatures as small

FALLS = {1: 0.9, 5: 0.7, 9: 0.5}


def answer(selection):
    best = selection["recommended"]
    return best["epoch"], best["verdict"], best["tied"], [round(end, 5) for end in best["interval"]]


def reported(client, name, scores=FALLS, column="own_f1"):
    for epoch, score in scores.items():
        client.run(name).log_checkpoint(epoch=epoch, metrics={column: score})


def cohort(folder, patients, seed):
    for number in range(4 * len(patients)):
        path = folder / "ab"[number % 2] / f"TCGA-AA-{patients[number // 4]:04}_{number}.png"
        small.write_tile(path, (150, 110 + 40 * (number % 2), 110), [seed, number])
    return folder


def test_the_version_is_printed(cli):
    assert cli("--version").out == f"histopick {histopick.__version__}\n"


def test_export_gives_the_recommended_checkpoint_without_rank_metrics(
    cli, client, checkpoints, tmp_path
):
    for file, score in zip(sorted(checkpoints.iterdir()), FALLS.values(), strict=True):
        client.run("falls").log_checkpoint(file, metrics={"own_f1": score})
    assert cli("export", "falls", "-o", tmp_path / "model", "--json").json["epoch"] == 1
    assert histopick.export("falls", tmp_path / "model").epoch == 1


def test_a_run_its_table_its_import_and_its_log_give_one_answer(cli, client, tiles, tmp_path):
    folder = small.write_dino_run(tmp_path / "run", range(1, 7))
    tasks = [f"--benchmark=a={tiles}", f"--benchmark=max:few_shot={tiles}"]
    reported(client, "ways", {epoch: 0.9 - epoch / 30 for epoch in range(1, 7)})
    log = f"tensorboard:{tmp_path / 'log'}"
    selection = cli("evaluate", folder, "--run=ways", *tasks, "--log-to", log, "--json").json
    assert "a_f1 and max_f1" in notices(selection)["shared_vote"]
    assert selection["recommended"]["epoch"] < 6
    (file := tmp_path / "ways.csv").write_text(cli("metrics", "export", "ways").out)
    cli("metrics", "import", "ways-again", file)
    for source in (file, "ways-again", log):
        assert answer(cli("select", source, "--json").json) == answer(selection), source


def test_seeds_give_one_verdict_before_and_after_an_import(cli, tmp_path):
    for run, offsets in {"a": (0, 0.03, -0.03), "b": (0.05, -0.01, 0.02)}.items():
        rows = (
            f"{seed},{epoch},{0.6 + epoch / 100 + offset + (epoch * seed % 3) / 1000}"
            for seed, offset in enumerate(offsets)
            for epoch in range(12)
        )
        (tmp_path / f"{run}.csv").write_text("\n".join(["seed,epoch,crc_f1", *rows]))
        cli("metrics", "import", f"seeds-{run}", tmp_path / f"{run}.csv")
    direct = cli("select", tmp_path / "a.csv", tmp_path / "b.csv", "--json").json
    assert direct["recommended"]["verdict"] == "likely"
    assert answer(cli("select", "seeds-a", "seeds-b", "--json").json) == answer(direct)


def test_init_puts_the_start_at_0_whatever_its_file_stores(cli, checkpoints, tiles, tmp_path):
    base = small.saved(tmp_path, small.dino_checkpoint(100), "base.pth")
    flags = ["--run=tuned", f"--benchmark=a={tiles}", "--init", base]
    selection = cli("evaluate", checkpoints, *flags, "--json").json
    assert selection["table"]["epoch"] == [0, 1, 5, 9]
    start = histopick.encoders.load("tuned@0")(small.IMAGES)
    small.assert_same(start, histopick.encoders.load(base)(small.IMAGES))
    wider = small.saved(tmp_path, small.timm_vit(embed_dim=32).state_dict(), "wider.pth")
    assert "--init is a ViT 32" in cli("evaluate", checkpoints, *flags[:-1], wider, status=2).err
    small.saved(checkpoints, small.dino_checkpoint(0), "first.pth")
    assert "is there too" in cli("evaluate", checkpoints, *flags, status=2).err


def test_a_run_remembers_its_start_and_takes_its_settings(cli, client, tiles, tmp_path):
    stated = {"num_heads": 2, "mean": [0.5] * 3, "std": [0.25] * 3}
    base = {"model": small.timm_vit(50).state_dict(), "epoch": 100, "args": stated}
    flags = ["--init", small.saved(tmp_path / "ft", base, "base.pth"), f"--benchmark=a={tiles}"]
    small.saved(tmp_path / "ft", small.timm_vit(51).state_dict(), "epoch1.pth")
    first = cli("evaluate", tmp_path / "ft", "--run=ft", *flags, "--json").json
    assert (first["table"]["epoch"], "assumed_settings" in notices(first)) == ([0, 1], False)
    assert cli("evaluate", tmp_path / "ft", "--run=ft", "--json").json["table"] == first["table"]
    tuned = histopick.encoders.load("ft@1").architecture
    assert (tuned.heads, tuned.std) == (2, (0.25,) * 3)


def test_a_run_has_the_heads_that_its_most_trained_checkpoint_shows(cli, client, tiles, tmp_path):
    models = {1: small.trained_vit(4, steps=0), 2: small.trained_vit(4)}
    client.run("logged").set_suite(benchmarks={"a": tiles})
    for epoch, model in models.items():
        small.saved(tmp_path / "bare", model.state_dict(), f"epoch{epoch}.pth")
        client.run("logged").log_checkpoint(model.state_dict(), epoch)
    client.run("logged").wait()
    done = cli("evaluate", tmp_path / "bare", "--run=bare", f"--benchmark=a={tiles}", "--json")
    assert "heads =" not in done.err + str(done.json["warnings"])
    assert done.json["table"] == client.run("logged").metrics()
    images = torch.nn.functional.interpolate(small.IMAGES, 32)
    for run in ("bare", "logged"):
        small.assert_same(histopick.encoders.load(f"{run}@1")(images), models[1](images))
    (config := tmp_path / "heads.toml").write_text("[encoder]\nheads = 2")
    cli("evaluate", tmp_path / "bare", "--run=bare", "--config", config)
    config.write_text("seed = 1")
    cli("evaluate", tmp_path / "bare", "--run=bare", "--config", config)
    [evaluation] = client.api.run_info(client.run("bare").id).evaluations
    assert (evaluation.protocol.encoder.heads, evaluation.protocol.seed) == (2, 1)


@pytest.mark.parametrize(
    "name", ["vit_small_patch16_224", "vit_small_patch14_reg4_dinov2", "deit3_small_patch16_224"]
)
def test_an_export_loads_into_the_architecture_that_it_came_from(client, tmp_path, name):
    model, again = (timm.create_model(name, depth=1, num_classes=0).eval() for _ in range(2))
    client.run(name).log_checkpoint(small.saved(tmp_path, small.shaken(model).state_dict()), 1)
    histopick.export(name, tmp_path / "out", epoch=1)
    assert json.loads((tmp_path / "out/config.json").read_text())["architecture"] == name
    again.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    images = torch.randn(1, 3, *model.patch_embed.img_size)
    small.assert_same(again(images), model(images))


@pytest.mark.parametrize("has_an_export", [False, True])
def test_an_interrupted_export_is_whole_or_absent(
    client, checkpoints, tmp_path, monkeypatch, has_an_export
):
    run, output, rename = client.run(f"cut-{has_an_export}"), tmp_path / "out", Path.replace
    for file in checkpoints.iterdir():
        run.log_checkpoint(file)
    if has_an_export:
        histopick.export(run.name, output, epoch=1)

    def content():
        return {file.name: file.read_bytes() for file in output.glob("*")}

    def interrupted(path, target):
        if (calls := next(counter)) == 0:
            raise KeyboardInterrupt
        return rename(path, target) if calls else None

    before, cuts = content(), 0
    monkeypatch.setattr(Path, "replace", interrupted)
    while True:
        counter = iter(range(-cuts, 100))
        try:
            histopick.export(run.name, output, epoch=5)
            break
        except KeyboardInterrupt:
            assert (content(), output.exists()) == (before, has_an_export)
            cuts += 1
    assert cuts > 3
    assert b"epoch 5" in content()["README.md"]


def test_groups_are_found_unless_the_user_opts_out(cli, tiles):
    done = cli("dataset", "add", "grouped", tiles, "--json")
    assert (done.json["manifest"]["groups"], "--no-groups" in done.err) == (5, True)
    assert (
        cli("dataset", "add", "loose", tiles, "--no-groups", "--json").json["manifest"]["groups"]
        == 0
    )


@pytest.mark.parametrize("option", [{"group_regex": r"_(\d+)\."}, {"no_groups": True}])
def test_a_path_keeps_its_grouping_when_it_is_given_again(client, tiles, option):
    run, seen = client.run(*option), []
    for options in (option, {}, {"group_regex": ""}):
        run.set_suite(benchmarks={"a": tiles}, **options)
        seen.append(client.api.run_info(run.id).evaluations)
    assert seen[0] == seen[1] != seen[2]


def test_a_held_out_task_loses_the_patients_of_a_benchmark(cli, client, checkpoints, tmp_path):
    command = [
        "evaluate",
        checkpoints,
        "--run=shared",
        f"--benchmark=a={cohort(tmp_path / 'a', range(8), 0)}",
    ]
    cli(*command, f"--held-out=b={cohort(tmp_path / 'b', range(4, 12), 1)}")
    cli("run", "download", "shared", "--epoch=9", "-o", tmp_path / "files")
    tested = (tmp_path / "files/epoch9-held_out_b-samples.csv").read_text()
    assert {n for n in range(12) if f"TCGA-AA-{n:04}" in tested} == {8, 9, 10, 11}
    refusal = cli(*command, f"--held-out=b={cohort(tmp_path / 'c', range(8), 2)}", status=2)
    assert "tcga-aa-0007" in refusal.err


def test_a_held_out_task_waits_for_the_end_of_training(client, checkpoints, tmp_path):
    run, api = client.run("live"), client.api
    tasks = [
        {name: cohort(tmp_path / name, range(n, n + 6), n)} for name, n in (("a", 0), ("b", 6))
    ]
    run.set_suite(benchmarks=tasks[0], held_out=tasks[1])
    for file in sorted(checkpoints.iterdir()):
        run.log_checkpoint(file)
        for job in api.jobs(run.id):
            api.wait_for(job, lambda _: None)
        assert not any(run.metrics()["held_out_b_auc"])
    run.wait()
    table = run.metrics()
    scored = {
        e for e, auc in zip(table["epoch"], table["held_out_b_auc"], strict=True) if auc is not None
    }
    assert scored == {9, run.select().recommended.epoch}


def test_a_name_that_is_also_another_folder_is_refused(
    cli, checkpoints, tiles, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cli("dataset", "add", "tiles", tiles)
    cli("evaluate", checkpoints, "--benchmark=a=tiles", "--dry-run")
    small.write_tile(tiles / "fat/patient0_99.png")
    refusal = cli("evaluate", checkpoints, "--benchmark=a=tiles", status=2).err
    for spelling in ("local/tiles", "./tiles"):
        assert spelling in refusal
        cli("evaluate", checkpoints, f"--benchmark=a={spelling}", "--dry-run")


def test_prune_keeps_what_is_asked_for_chosen_or_irreplaceable(cli, client, tmp_path):
    folder, run = small.write_dino_run(tmp_path / "run", range(41, 49)), client.run("pruned")
    for epoch, file in enumerate(files := sorted(folder.iterdir()), start=1):
        metrics = {"a_f1": epoch / 10, "b_f1": 0.5 - abs(epoch - 2) / 50}
        run.log_checkpoint(file, metrics=metrics)
    assert cli("select", "pruned", "--ignore=a", "--json").json["recommended"]["epoch"] == 42
    files[2].unlink()
    client.run("teachers").set_suite(key="teacher")
    client.run("teachers").log_checkpoint(files[4])
    plan = cli("prune", "pruned", "--keep=44", "--yes", "--json").json
    assert plan["epochs"] == [41, 45, 46, 47]
    assert plan["files"] == [str(files[n]) for n in (0, 5, 6)]


def test_prune_leaves_a_run_in_place_usable(cli, client, tiles, tmp_path):
    folder = small.write_dino_run(tmp_path / "run", [21, 22, 23])
    cli("evaluate", folder, "--run=placed", f"--benchmark=a={tiles}", "--in-place")
    reported(client, "placed", {21: 0.1, 22: 0.5, 23: 0.9})
    plan = cli("prune", "placed", "--yes", "--json").json
    assert (plan["epochs"], str(folder / "checkpoint0020.pth") in plan["files"]) == ([], True)
    cli("export", "placed", "--epoch=21", "-o", tmp_path / "model")


def test_rewind_asks_first(cli, client):
    reported(client, "rewound")
    assert "--yes" in cli("run", "rewind", "rewound", "--to=1", status=2).err
    assert client.run("rewound").metrics()["epoch"] == [1, 5, 9]
    cli("run", "rewind", "rewound", "--to=1", "--yes")
    assert client.run("rewound").metrics()["epoch"] == [1]


def test_a_second_comparison_leaves_the_first_as_it_was(cli, checkpoints, tiles, tmp_path):
    other = small.write_class_folders(tmp_path / "other", seed=1)
    reference = small.saved(tmp_path, small.timm_vit(7).state_dict(), "reference.pth")
    for run, data in (("first", tiles), ("second", other)):
        cli("evaluate", checkpoints, "--run", run, f"--benchmark={run}={data}")
    before = cli("compare", "first", reference, "--json").json
    cli("compare", "second", reference)
    names = [row["run"] for row in before["runs"] if row["run"] != "first"]
    assert cli("compare", "first", *names, "--json").json == before


def test_an_evaluate_whose_settings_were_replaced_prints_no_scores(
    cli, client, checkpoints, tiles, monkeypatch
):
    wait = Run.wait

    def overtaken(run):
        run.set_suite(config={"seed": 7})
        wait(run)

    monkeypatch.setattr(Run, "wait", overtaken)
    done = cli("evaluate", checkpoints, "--run=raced", f"--benchmark=a={tiles}", status=2)
    assert (done.out, "Another command" in done.err) == ("", True)


def test_a_job_that_is_cancelled_during_the_upload_stays_so(
    cli, client, tiles, tmp_path, monkeypatch
):
    folder, put = small.write_dino_run(tmp_path / "run", [31, 32]), Api.put_checkpoint

    def put_and_cancel(api, run, epoch, update):
        info = put(api, run, epoch, update)
        if epoch == 32:
            api.http.send("POST", f"/jobs/{api.jobs(run)[-1].id}/cancel")
        return info

    monkeypatch.setattr(Api, "put_checkpoint", put_and_cancel)
    command = ["evaluate", folder, "--run=cancelled", f"--benchmark=a={tiles}", "--json"]
    assert cli(*command, status=1).json["table"]["a_f1"][1] is None
    assert "retried" not in cli("history").out
    monkeypatch.setattr(Api, "put_checkpoint", put)
    assert None not in cli(*command).json["table"]["a_f1"]


@pytest.mark.parametrize(
    ("before", "after"), [(0o755, 0o700), (0o777, 0o700), (0o2775, 0o2770), (0o750, 0o750)]
)
def test_a_home_is_private_unless_it_was_shared_on_purpose(home, before, after):
    home.mkdir()
    home.chmod(before)
    histopick.Client().close()
    assert stat.S_IMODE(home.stat().st_mode) == after


def test_serve_lets_in_only_its_link_and_the_homes_own_commands(home, tmp_path):
    server = start("serve", "--port", 0)
    try:
        link = server.stdout.readline().split()[-1]
        url = link.partition("/sign-in")[0]
        with httpx2.Client(base_url=url, trust_env=False, follow_redirects=True) as browser:
            assert browser.get("/v1/runs").status_code == 401
            assert browser.get("/").url.path == "/sign-in"
            assert browser.get(link).url.path == "/"
            assert browser.get("/v1/runs").is_success
        finish(start("run", "list", url=url))
        finish(start("run", "list", url=url, home=tmp_path / "another"), 2)
    finally:
        server.terminate()
    assert link.rpartition("=")[2] not in server.communicate()[1]
    assert not [*home.glob("serving/*")]
