"""The recommendation, wherever a user meets it."""

import json

import numpy as np
import pytest

import histopick
from histopick import InputError
from tools.fixtures.miniatures import write_dino_run, write_toml

F1 = [0.60, 0.70, 0.78, 0.84, 0.80, 0.76]


def test_a_trainers_log_goes_by_step_from_the_file_to_a_run_and_back(cli, tmp_path):
    history = []
    for n, f1 in enumerate(F1, start=1):
        history.append({"epoch": n - 0.5, "step": 100 * n - 50, "loss": 3 / n})
        history.append({"epoch": n, "step": 100 * n, "eval_f1": f1, "eval_rankme": 100})
    (file := tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    selection = cli("select", file, "--json").json
    chosen = [selection["recommended"]["epoch"], selection["picks"]["all_round"]["epoch"]]
    assert (selection["axis"], chosen) == ("step", [400, 400])

    assert "Imported 6 steps" in cli("metrics", "import", "steps", file).out
    cli("report", "steps", "-o", tmp_path / "r.html", "--charts", tmp_path)
    texts = [
        cli(*words).out
        for words in (["select", "steps"], ["run", "show", "steps"], ["compare", "steps"])
    ]
    texts += [(tmp_path / name).read_text() for name in ("r.html", "metrics.svg", "grid.svg")]
    assert "Use step 400." in texts[0]
    assert "Use step 400" in texts[3]
    assert not any("epoch" in text.lower() for text in texts)
    assert cli("metrics", "export", "steps").out.startswith("step,")
    assert "recorded by step" in cli("select", "steps", "--axis", "epoch", status=2).err


def test_steps_join_a_run_of_epochs_on_the_steps_that_it_recorded(cli, client, tmp_path):
    run = client.run("joined")
    for epoch in (1, 2):
        run.log_checkpoint(epoch=epoch, step=100 * epoch)
    (file := tmp_path / "steps.csv").write_text("step,f1\n100,0.5\n200,0.6")
    assert "joined on the step" in cli("metrics", "import", "joined", file).out
    assert run.metrics() == {"epoch": [1, 2], "f1": [0.5, 0.6]}


def test_a_table_never_joins_a_run_on_numbers_of_another_kind(cli, client, tmp_path):
    def imported(content, status=0):
        (tmp_path / "t.csv").write_text(content)
        return cli("metrics", "import", "kinds", tmp_path / "t.csv", status=status)

    imported("epoch,f1\n1,0.5\n2,0.6")
    assert "goes by step, and run kinds by epoch" in imported("step,aji\n1000,0.5", 2).err
    assert "no checkpoint files" in imported("file,aji\na.pt,0.1\nb.pt,0.2", 2).err
    imported("epoch,file,f1\n1,b.pt,0.5\n2,a.pt,0.6")
    imported("file,aji\na.pt,0.1\nb.pt,0.2")
    assert client.run("kinds").metrics() == {"epoch": [1, 2], "f1": [0.5, 0.6], "aji": [0.2, 0.1]}


def test_roles_directions_and_standard_errors_outlive_an_import_and_an_export(cli, tmp_path):
    rows = [f"{epoch},{1 - f1:.2f},0.01" for epoch, f1 in enumerate(F1)]
    (file := tmp_path / "mine.csv").write_text("\n".join(["epoch,mine,mine_stderr", *rows]))
    direct = cli("select", file, "--lower", "mine", "--json").json
    assert (direct["recommended"]["epoch"], direct["recommended"]["verdict"]) == (3, "clear")
    cli("metrics", "import", "mine", file, "--lower", "mine")
    file.write_text(cli("metrics", "export", "mine").out)
    for source in ("mine", file):
        assert cli("select", source, "--json").json["recommended"] == direct["recommended"]
    assert "Lower is better: mine" in cli("select", "mine").out


def test_aliases_held_out_tasks_export_compare_and_prune_follow_it(cli, client, tmp_path, tiles):
    folder, run = write_dino_run(tmp_path / "run", range(1, 7)), client.run("apart")
    for epoch, f1 in enumerate(F1, start=1):  # the rank metric holds the paper's pick at epoch 2
        metrics = {"f1": f1, "f1_stderr": 0.002, "my_lidar": 100 * (epoch == 2) + 100}
        run.log_checkpoint(epoch=epoch, metrics=metrics)
    selection = cli("evaluate", folder, "--run", "apart", f"--held-out=t={tiles}", "--json").json
    best, table = selection["recommended"], selection["table"]
    assert (best["epoch"], selection["picks"]["all_round"]["epoch"]) == (4, 2)
    assert (best["file"], best["weights"]) == (
        "checkpoint0003.pth",
        client.api.checkpoints(run.id)[3].weights,
    )
    assert [e for e in table["epoch"] if table["held_out_t_auc"][e - 1] is not None] == [2, 4, 6]
    assert "Measured change on tasks that had no vote" in cli("select", "apart").out
    assert client.api.run_info(run.id).recommended == 4

    named, own = (histopick.encoders.load(s) for s in ("apart@recommended", folder / best["file"]))
    np.testing.assert_array_equal(*(next(model.parameters()).detach() for model in (named, own)))

    assert (
        "leave out --pick"
        in cli("export", "apart", "--pick=all_round", "-o", tmp_path / "paper").err
    )
    assert "recommends epoch 4 instead" in (tmp_path / "paper/README.md").read_text()
    exported = cli("export", "apart", "-o", tmp_path / "ours", "--json")
    assert exported.json["epoch"] == 4
    assert "recommends this checkpoint.** A clear gain" in (tmp_path / "ours/README.md").read_text()

    first = cli("compare", "apart", "--json").json["rows"][0]
    assert (first["pick"], first["epoch"]) == ("recommended", 4)
    assert cli("prune", "apart", "--yes", "--json").json["kept"]["4"] == "is the recommended pick"


def test_benchmarks_alone_are_evaluated_with_repeats(cli, client, checkpoints, tiles, tmp_path):
    command = ["evaluate", checkpoints, "--run", "alone", f"--benchmark=crc={tiles}", "--json"]
    output = cli(*command)
    assert "need rank metrics" in output.err
    assert output.json["recommended"]["epoch"] in (1, 5, 9)
    assert "spread between seeds" in output.json["notes"][0]
    assert (
        "Leave out --pick"
        in cli("export", "alone", "--pick=all_round", "-o", tmp_path / "m", status=2).err
    )

    once = cli(*command, "--config", write_toml(tmp_path / "once.toml", repeats=1)).json
    assert "spread between seeds" not in once["notes"][0]
    assert cli("run", "show", "alone", "--json").json["repeats"] == 1
    with pytest.raises(InputError, match="repeats"):
        client.run("alone").set_suite(config={"repeats": 0})
