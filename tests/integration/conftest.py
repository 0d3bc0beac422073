import json
import runpy
import signal
import sys
from dataclasses import dataclass

import pytest
from fastapi.testclient import TestClient

import histopick
from histopick_cli.__main__ import main
from histopick_local import create_app
from histopick_store import access
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from tools.fixtures.miniatures import write_class_folders, write_dino_run


@dataclass
class Output:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Holds one embedded server open, so that a module's tests share its warm worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HISTOPICK_HOME", str(tmp_path_factory.mktemp("home")))
        with histopick.Client() as client:
            yield client


@pytest.fixture
def cli(client, capsys, monkeypatch):
    """Runs a command in this process, where an unexpected exception fails the test."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["histopick", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        output = Output(ending.value.code, *capsys.readouterr())
        assert output.status == status, output
        return output

    return cli


@pytest.fixture
def case(real_data, tmp_path):
    """Writes one of the inputs that were reported to be misread."""

    def case(name):
        runpy.run_path(real_data.parent / "cases/make_cases.py")["CASES"][name](tmp_path)
        return tmp_path

    return case


@pytest.fixture
def tiles(tmp_path):
    return write_class_folders(tmp_path / "tiles")


@pytest.fixture
def checkpoints(tmp_path):
    return write_dino_run(tmp_path / "checkpoints", [1, 5, 9])


@pytest.fixture
def suite(tmp_path, tiles):
    """The flags of a small sweep."""
    (tmp_path / "small.toml").write_text("repeats = 2\n[lidar]\ntiles = 8\nviews = 3\n")
    return ["--tiles", tiles, "--benchmark", f"crc={tiles}", "--config", tmp_path / "small.toml"]


@pytest.fixture
def visit(client):
    """Gives a browser on the client's home, signed in with a new token."""
    store = Store(StoreSettings())
    services = ["registry", "selection", "dashboard"]
    app = create_app(store, lambda secret: access.authenticate(store, secret), services)

    def visit(role="writer", team="local"):
        with store.transaction() as db:
            secret = access.issue(db, access.team_named(db, team), role, f"the {role}")[1]
        (browser := TestClient(app, headers={"Accept": "text/html"})).get(
            f"/sign-in?token={secret}"
        )
        return browser

    return visit
