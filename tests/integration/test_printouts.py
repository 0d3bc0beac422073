"""What the commands and the pages say, where a wrong word would mislead."""

import logging

import httpx2
import pytest
from fastapi.testclient import TestClient

from histopick.schemas.selections import Estimate
from histopick.selection.run_set import differences
from histopick.selection.summary import estimate
from histopick_local import create_app
from histopick_store import access
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from tools.fixtures.miniatures import timm_vit


@pytest.fixture
def visit(client):
    """Gives a browser on the client's home, signed in with a new token."""
    store = Store(StoreSettings())
    services = ["registry", "selection", "dashboard"]
    app = create_app(store, lambda secret: access.authenticate(store, secret), services)

    def visit(role):
        with store.transaction() as db:
            secret = access.issue(db, access.team_named(db, "local"), role, f"the {role}")[1]
        (browser := TestClient(app)).get("/sign-in", params={"token": secret})
        return browser

    return visit


def test_a_run_of_steps_is_never_said_to_have_epochs(cli, client, visit, tmp_path):
    (run := client.run("long")).log_checkpoint(timm_vit(), step=50_000, metrics={"f1": 0.5})
    assert "export long --step 50000" in visit("reader").get(f"/runs/{run.id}").text
    assert "Wrote step 50000" in cli("export", "long", "--step=50000", "-o", tmp_path / "a").out
    download = ["run", "download", "long", "-o", tmp_path, "--step"]
    assert "step50000.safetensors" in cli(*download, 50_000).out
    assert "for step 7" in cli(*download, 7, status=2).err


def test_tokens_are_for_admins_whose_own_is_marked_and_any_text_is_only_refused(visit):
    assert 'href="/tokens"' not in visit("reader").get("/").text
    rows = (admin := visit("admin")).get("/tokens").text.split("<tr>")
    assert ["the admin" in row for row in rows if "Yours" in row] == [True]
    assert "wrong or revoked" in admin.get("/sign-in", params={"token": "пароль"}).text


def test_a_report_says_what_it_was_told_to_ignore(cli, tmp_path):
    (table := tmp_path / "t.csv").write_text("epoch,f1,monuseg_aji\n1,0.5,0.9\n2,0.6,0.3")
    cli("report", table, "--ignore", "monuseg", "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert page.index("--ignore monuseg") < page.index("Use epoch")


def test_polling_stays_out_of_a_trainers_log(client, caplog):
    with caplog.at_level(logging.INFO):
        client.run("quiet").wait()
        with httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200))) as own:
            own.get("http://tracker.invalid")
    # pytest also listens to loggers that pass nothing on.
    heard = [r.getMessage() for r in caplog.records if logging.getLogger(r.name).propagate]
    assert ["tracker.invalid" in message for message in heard] == [True]


def test_small_values_keep_their_digits_and_zero_has_no_minus():
    assert [estimate(Estimate(value=x)) for x in (0.0008, 0.0011)] == ["0.00080", "0.0011"]
    assert estimate(Estimate(value=-1e-6, low=-0.1, high=0.1), "+") == "+0.000 [-0.100, +0.100]"


def test_unlike_protocols_are_told_by_the_setting_and_both_values():
    protocols = [{"settings": {"test_share": share, "epochs": 50}} for share in (0.2, 0.3)]
    assert [*differences(protocols)] == ["test_share (0.2 and 0.3)"]
