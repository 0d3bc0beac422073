"""histopick as a library."""

import doctest
import inspect
import re
from functools import partial
from importlib.metadata import version
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

import histopick
from histopick import InputError
from histopick.schemas.datasets import Index
from histopick.workflows import watching
from histopick_cli.commands.evaluate import evaluate as evaluate_command
from tools.fixtures import miniatures as small

ROOT = Path(__file__).parents[2]
TABLE = {"step": [10, 20, 30], "rankme": [1, 3, 2], "<b>_f1": [0.5, 0.9, 0.6]}


def scores_at(selection, row):
    return {name: selection.table[name][row] for name in selection.metrics() if name != "loss"}


def test_python_has_the_commands_dry_run_and_watch(cli, client, checkpoints, tiles, monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.05)
    options = {"run": "ways", "benchmarks": {"crc": tiles}, "client": client}
    plan = histopick.evaluate(checkpoints, dry_run=True, **options)
    assert [job.epoch for job in plan.jobs] == [1, 5, 9, None]
    assert client.api.own_run("ways") is None
    watched = histopick.evaluate(checkpoints, watch=True, idle=0, **options)
    assert histopick.evaluate(checkpoints, dry_run=True, **options).jobs == []
    assert cli("evaluate", checkpoints, "--run", "ways", "--json").json["table"] == watched.table
    assert watched.table["epoch"] == [1, 5, 9]


def test_every_flag_of_evaluate_is_an_argument_of_the_function():
    flags = {*inspect.signature(evaluate_command).parameters} - {"as_json", "benchmark", "column"}
    assert flags == {*inspect.signature(histopick.evaluate).parameters} - {
        "client",
        "benchmarks",
        "columns",
    }


def test_measure_gives_the_numbers_of_evaluate(client, checkpoints, tiles, tmp_path):
    benchmarks = {"crc": tiles, "l:logistic": tiles, "m": small.write_monuseg(tmp_path / "m")}
    light = {"decoder": "light", "light": {"steps": 2, "width": 4, "zoom": 1}}
    config = small.SMALL_SAMPLES | {"seed": 3, "nuclei": light}
    suite = {"tiles": tiles, "benchmarks": benchmarks, "branch": "teacher", "config": config}
    file = checkpoints / "checkpoint0004.pth"
    selection = histopick.evaluate(file, run="same", **suite)
    assert histopick.measure(file, **suite) == pytest.approx(scores_at(selection, 0), rel=1e-5)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["plain", "compiled"])
def test_a_logged_module_is_scored_as_it_runs(client, tiles, wrap, request):
    model = small.timm_vit(num_heads=4, global_pool="avg", img_size=224)
    suite = {"tiles": tiles, "benchmarks": {"crc": tiles}, "config": small.SMALL_SAMPLES}
    (run := client.run(request.node.name)).set_suite(**suite)
    run.log_checkpoint(wrap(model), step=5000)
    run.wait()
    selection = run.select()
    assert (selection.axis, selection.recommended.epoch) == ("step", 5000)
    assert histopick.measure(model, **suite) == pytest.approx(scores_at(selection, 0), rel=1e-3)


@pytest.mark.parametrize("changes", [{"act_layer": "mish"}, {"global_pool": "max"}])
def test_a_module_that_would_be_stored_as_another_function_is_refused(client, changes):
    model, state = small.timm_vit(**changes).train(), torch.get_rng_state()
    with pytest.raises(InputError, match="would give other features"):
        client.run("unlike").log_checkpoint(model, epoch=1)
    assert (model.training, torch.get_rng_state().equal(state)) == (True, True)


@pytest.mark.parametrize("form", ["module", "state dict", "file", "evaluate"])
def test_a_run_refuses_another_model_and_keeps_its_scores(client, tiles, tmp_path, form):
    (run := client.run(f"one model, and {form}")).set_suite(tiles, rank_metrics=["rankme"])
    run.log_checkpoint(small.timm_vit().state_dict(), epoch=1)
    run.wait()
    before, wider = run.metrics(), small.timm_vit(embed_dim=128, num_heads=2)
    torch.save(wider.state_dict(), file := tmp_path / "2.pth")
    sources = {"module": wider, "state dict": wider.state_dict(), "file": file}
    add = (
        partial(run.log_checkpoint, sources[form], epoch=2)
        if form in sources
        else partial(histopick.evaluate, file, run.name, client=client)
    )
    with pytest.raises(InputError, match=r"is a ViT 128 wide .* epoch 1 .* is a ViT 64 wide"):
        add()
    run.wait()
    assert run.metrics() == before


def test_a_run_of_steps_refuses_an_epoch_alone(client):
    (run := client.run("no epochs")).log_checkpoint(step=100, loss=1)
    with pytest.raises(InputError, match="goes by step"):
        run.log_checkpoint(epoch=0, metrics={"f1": 0.5})


def test_a_state_dict_is_stored_as_its_file_would_be(client, tmp_path):
    torch.save(state := small.dino_checkpoint(7), tmp_path / "a.pth")
    for name, source in (("from a file", tmp_path / "a.pth"), ("from memory", state)):
        client.run(name).log_checkpoint(source)
    [file], [memory] = (
        client.api.checkpoints(client.run(n).id) for n in ("from a file", "from memory")
    )
    assert (memory.epoch, memory.weights, memory.file) == (7, file.weights, None)


@pytest.mark.parametrize(
    ("names", "stored", "axis", "places"),
    [
        (["exp0/model.pth"] * 2, [None, None], "step", [2, 4]),
        (["last.ckpt"] * 2, [0, 1], "step", [2, 4]),
        (["step2.pth", "step4.pth"], [None, None], "step", [2, 4]),
        (["epoch7.pth", "epoch8.pth"], [None, None], "epoch", [7, 8]),
        (["last.ckpt"] * 2, [7, 8], "epoch", [7, 8]),
    ],
)
def test_a_step_alone(client, tmp_path, request, names, stored, axis, places):
    run = client.run(request.node.name)
    for step, name, epoch in zip((2, 4), names, stored, strict=True):
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save({"state_dict": small.timm_vit(step).state_dict(), "epoch": epoch}, file)
        run.log_checkpoint(file, step=step)
    run.log_checkpoint(step=4, metrics={"f1": 0.5})
    assert (run.select().axis, run.metrics()) == (axis, {"epoch": places, "f1": [None, 0.5]})


def test_a_bad_file_is_among_the_problems_and_only_bad_files_are_an_error(
    client, checkpoints, tiles
):
    (checkpoints / "checkpoint0099.pth").write_text("no")
    selection = histopick.evaluate(checkpoints, "partly", benchmarks={"crc": tiles})
    assert selection.table["epoch"] == [1, 5, 9]
    assert re.search("Error: .*checkpoint0099.pth", repr(selection))
    with pytest.raises(InputError, match=r"checkpoint0099\.pth"):
        histopick.evaluate(checkpoints / "checkpoint0099.pth", "never", benchmarks={"crc": tiles})
    assert client.api.own_run("never") is None


def test_a_selection_shows_itself():
    selection = histopick.select(TABLE)
    lines = str(selection).splitlines()
    assert (lines[0], len(lines) < 12) == ("Use step 20.", True)
    assert ["<b>_f1", "0.9000", "0.9000", "0.9000", "0.6000"] in map(str.split, lines)
    page = selection._repr_html_()
    assert ("&lt;b&gt;_f1" in page, "<b>" in page, "data:image/svg" in page) == (True, False, True)
    frame = selection.to_dataframe()
    assert frame.reset_index().to_dict("list") == TABLE
    assert histopick.select(frame).recommended == selection.recommended


def test_completion_lists_the_public_names_and_the_version():
    assert {*dir(histopick)} == {*histopick.__all__, "__version__"} > {"measure", "plugins"}
    assert histopick.__version__ == version("histopick")


@pytest.mark.parametrize(
    "call",
    [
        lambda run: histopick.evaluate(42),
        lambda run: histopick.evaluate(small.timm_vit()),
        lambda run: histopick.evaluate("random:vit_tiny", run=3),
        lambda run: histopick.evaluate("a", benchmarks=["tiles"]),
        lambda run: histopick.evaluate("a", client="http://localhost"),
        lambda run: histopick.evaluate("random:vit_tiny", benchmarks={"a": len}),
        lambda run: histopick.select(42),
        lambda run: histopick.select(TABLE, ignore=5),
        lambda run: histopick.compare(42),
        lambda run: histopick.export(42, "model"),
        lambda run: histopick.export("r", None),
        lambda run: histopick.export("r", "model", epoch="best"),
        lambda run: histopick.report(TABLE, 42),
        lambda run: histopick.encoders.load(small.timm_vit()),
        lambda run: histopick.rank.rankme("z"),
        lambda run: run.set_suite(tiles=42),
        lambda run: run.set_suite(config=[1]),
        lambda run: run.log_checkpoint(42, epoch=1),
        lambda run: run.log_checkpoint(torch.nn.Linear(2, 2), epoch=1),
        lambda run: run.log_checkpoint(epoch="one"),
        lambda run: run.log_checkpoint(epoch=1, loss=torch.ones(2)),
        lambda run: run.log_checkpoint(epoch=1, metrics=[0.5]),
        lambda run: run.select(smooth="very"),
        lambda run: run.wait("long"),
    ],
)
def test_a_wrong_type_is_an_input_error(client, call):
    with pytest.raises(InputError):
        call(client.run("types"))


@pytest.fixture
def lab(tmp_path, checkpoints, tiles, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def public_objects(name="histopick", thing=histopick):
    yield name, thing
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from public_objects(f"{name}.{member}", getattr(thing, member))
    elif isinstance(thing, type):
        fields = getattr(thing, "__dataclass_fields__", ())
        for member, value in vars(thing).items():
            is_hidden = member in fields or member.startswith(("_", "on_"))  # a trainer's hooks
            if inspect.isfunction(value) and not is_hidden:
                yield f"{name}.{member}", value


def test_each_public_function_names_its_arguments_and_has_an_example_that_runs(client, lab):
    histopick.evaluate("checkpoints", "luad", benchmarks={"crc": "tiles"})
    names = {"histopick": histopick, "np": np, "torch": torch, "tiny": small.TINY_MISO}
    names |= {"client": client, "run": client.run("examples")}
    names["index"] = Index(paths=[""] * 20, labels=["a", "b"] * 10)
    # These two are plain records, and the third is what histopick passes in.
    records = ("Outcome", "Predictions", "Task", "Settings", "Error", "Run")
    runner, functions = doctest.DocTestRunner(), dict(public_objects())
    for name, function in functions.items():
        if inspect.ismodule(function) or name.endswith(records) or ".Task." in name:
            continue
        text = inspect.getdoc(function) or ""
        arguments = {*inspect.signature(function).parameters} - {"self"}
        assert {a for a in arguments if not re.search(rf"\b{a}\b", text)} == set(), name
        example = doctest.DocTestParser().get_doctest(text, dict(names), name, None, None)
        failed, attempted = runner.run(example)
        assert (failed, attempted > 0) == (0, True), name
    assert {"histopick.measure", "histopick.Run.select"} < functions.keys()


def test_the_notebook_runs_in_a_kernel(lab, home):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": lab}}).execute()
    shown = [o.data for cell in notebook.cells for o in cell.get("outputs", ()) if "data" in o]
    assert re.search("(?s)Use epoch .*<img", shown[0]["text/html"])
    assert "'silhouette':" in shown[2]["text/plain"]
    assert (lab / "encoder/model.safetensors").exists()
