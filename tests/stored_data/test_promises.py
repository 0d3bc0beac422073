"""What a release stored opens."""

import json
import sqlite3
import tarfile
from contextlib import closing

import httpx2
import numpy as np
import pytest

import histopick
from histopick._utils.reporting import Reporter
from histopick.client.datasets import tile_batches
from histopick.tables.companions import NAMES
from histopick_cli.direct_training import train_here
from histopick_store.backup import restore
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from tests.processes import count
from tools.stored_home import COLOURS, FOLDER, IMAGE, SITES, narrow_model


def test_a_newer_servers_fields_are_passed_over(home, monkeypatch):
    parse = httpx2.Response.json

    def with_more(response):
        return parse(response, object_hook=lambda d: d | {"new": 1} if "profile" in d else d)

    with histopick.Client() as client:
        (run := client.run("r")).set_suite(profile="quick")
        monkeypatch.setattr(httpx2.Response, "json", with_more)
        assert client.api.run_info(run.id).suite.profile == "quick"


def scores(table):
    """Without the columns of their noise, which earlier releases did not export."""
    return {name: column for name, column in table.items() if not NAMES.fullmatch(name)}


RELEASES = sorted(path.name[5:-7] for path in FOLDER.glob("home-*.tar.xz"))
since_0_2 = pytest.mark.parametrize("expected", RELEASES[1:], indirect=True)
since_0_3 = pytest.mark.parametrize("expected", RELEASES[2:], indirect=True)


def test_this_release_has_a_stored_home():
    assert histopick.__version__ in RELEASES or ".dev" in histopick.__version__


@pytest.fixture(params=RELEASES)
def expected(request, home):
    with tarfile.open(FOLDER / f"home-{request.param}.tar.xz") as archive:
        archive.extractall(home.parent, filter="data")
    return json.loads((home.parent / "expected.json").read_text())


def test_a_released_home_opens_whole_and_its_training_resumes(expected):
    with histopick.Client() as client, narrow_model:
        api, run = client.api, client.run("unfinished", create=False)
        assert scores(run.metrics()) == scores(expected["metrics"])
        stored = api.http.send("GET", f"/selections/{expected['selection']['id']}").json()
        assert all(
            stored[key] == expected["selection"][key]
            for key in ("table", "columns", "warnings", "notes")
        )
        assert (
            run.select().picks["all_round"].weights
            == expected["selection"]["picks"]["all_round"]["weights"]
        )

        assert api.run_info(run.id).recommended == run.select().recommended.epoch

        [(paths, tiles)] = tile_batches(api, api.run_info(run.id).suite.tiles, skip_corrupt=False)[
            1
        ]
        for path, tile in zip(paths, tiles, strict=True):
            label, number = path.removesuffix(".png").split("/")
            assert (tile == np.add(COLOURS[label], 5 * int(number))).all()

        jobs = api.jobs(run.id)
        run.set_suite()  # planned by today's code
        assert (scores(run.metrics()), api.jobs(run.id)) == (scores(expected["metrics"]), jobs)

        train_here(api, run.name)
        run.wait()
        resumed, whole = run.metrics(), client.run("finished").metrics()
        assert resumed["loss"] == pytest.approx(whole["loss"], rel=1e-3)
        assert resumed["rankme"][:2] == expected["metrics"]["rankme"]
        assert resumed["colour_f1"][2] is not None

        # The stored weights, scored anew.
        run.set_suite(config={"seed": 1, "lidar": {"views": 3}})
        run.wait()
        assert run.metrics()["rankme"][:2] == pytest.approx(expected["metrics"]["rankme"], rel=1e-3)


@since_0_2
def test_other_models_sites_and_continued_runs_open(expected):
    with histopick.Client() as client:
        for name, table in expected["others"].items():
            run = client.run(name, create=False)
            jobs = client.api.jobs(run.id)
            run.set_suite()
            new = client.api.jobs(run.id)[len(jobs) :]
            assert scores(run.metrics()) == scores(table)
            assert {job.epoch for job in new} <= {None}, "only the floor is new"
        features = histopick.encoders.load("copied@1")(IMAGE).detach()
        np.testing.assert_allclose(features, expected["features"], atol=1e-4)
        train_here(client.api, "begun")
        losses = client.run("begun").metrics()["loss"]
        assert losses[1:] == pytest.approx(expected["continued_loss"][1:], rel=1e-3)


@since_0_3
def test_a_run_on_a_budget_keeps_its_steps_floor_and_average(expected):
    stored = expected["steps"]
    with histopick.Client() as client:
        jobs, run = client.api.jobs(), client.run("steps", create=False)
        run.set_suite()
        assert client.api.jobs() == jobs
        now = run.select().model_dump(mode="json")
    assert (now["axis"], now["table"]) == ("step", stored["table"])
    quality, was = (s["explanation"]["benchmarks"]["colour_f1"] for s in (now, stored))
    assert quality["random_weights"] == was["random_weights"] > 0
    assert [a["source"] for a in now["averages"]] == [a["source"] for a in stored["averages"]] != []


@since_0_2
def test_a_released_shards_results_are_gathered(expected, home, monkeypatch):
    folder = home.parent
    monkeypatch.setenv("HISTOPICK_HOME", str(folder / "empty"))
    benchmarks = {name: folder / table for name, table in SITES.items()}
    with histopick.Client() as client:
        selection = histopick.evaluate(
            folder / "copied", "r", None, benchmarks, results=folder / "results", client=client
        )
        assert scores(selection.table) == scores(expected["others"]["copied"])
        assert {job.epoch for job in client.api.jobs()} <= {None}, "only the floor is new"


@pytest.mark.parametrize("has_its_files", [True, False])
def test_scores_that_rested_on_a_leak_or_a_wrong_guess_are_computed_again(
    home, caplog, has_its_files
):
    """Release 0.2.0 scored a bare ViT of four heads as one of one. The tiles' files are gone.

    `named` has six slides in its names, and `arms` six patients beside a column `group`.
    """
    with tarfile.open(FOLDER / "leaky-0.2.0.tar.xz") as archive:
        archive.extractall(home.parent, filter="data")
    expected = json.loads((home.parent / "expected.json").read_text())
    with histopick.Client() as client:
        api, run = client.api, client.run("leaky", create=False)
        assert scores(run.metrics()) == expected["table"]
        before = {each.name: each.protocol for each in api.run_info(run.id).evaluations}
        histopick.export("leaky", home.parent / "model", client=client)
        assert histopick.encoders.load(home.parent / "model").architecture.heads == 4
        if has_its_files:
            histopick.evaluate(home.parent / "run", "leaky", client=client)
        else:
            run.set_suite()
            run.wait()
        best = run.select().recommended
        now = {each.name: each for each in api.run_info(run.id).evaluations}
        groups = {name: api.dataset(each.dataset).manifest.groups for name, each in now.items()}
    assert groups == {"named": 6, "arms": 6, "plain": 0}
    assert now["plain"].protocol.data == before["plain"].data
    assert {each.protocol.encoder.heads for each in now.values()} == {4}
    assert best.weights == expected["weights"]
    assert count(home, "results") == 9, "three old, three new, and their floors"
    assert all(why in caplog.text for why in ("heads = 4", "6 patients or slides", "`patient_id`"))


def test_a_released_home_moves_onto_postgresql(expected, home, servers):
    variables = {k.removeprefix("HISTOPICK_").lower(): v for k, v in servers.new_platform().items()}
    restored = restore(store := Store(StoreSettings(**variables)), home, Reporter(), "lab")
    store.engine.dispose()
    assert (restored.runs, restored.lost) == (count(home, "runs"), [])


def test_a_gpu_run_of_0_1_0_keeps_its_float32_decoder(home):
    with tarfile.open(FOLDER / "home-0.1.0.tar.xz") as archive:
        archive.extractall(home.parent, filter="data")
    with closing(sqlite3.connect(home / "histopick.db")) as database, database:
        database.execute("UPDATE runs SET precision = 'float16' WHERE name = 'unfinished'")
    with histopick.Client() as client:
        suites = {run.name: client.api.run_info(run.id).suite for run in client.runs()}
    assert suites["unfinished"].config["nuclei"] == {"mixed_precision": False}
