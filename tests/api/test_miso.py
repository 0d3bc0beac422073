from unittest.mock import Mock

from histopick.errors import UnavailableError
from histopick.miso.experiment import Tally
from histopick.miso.learning import Trainer
from tools.fixtures.miniatures import TINY_MISO


def test_another_attempt_goes_on_from_the_stored_training(lab, monkeypatch):
    body = {"scenario": "GSP", "profile": "quick", "config": TINY_MISO}
    assert "epoks" in lab.refusal(422, "POST", "/miso", json=body | {"config": {"epoks": 1}})
    job = lab.call("POST", "/miso", (202,), json=body)["id"]
    with monkeypatch.context() as patch:
        patch.setattr(Tally, "add", Mock(side_effect=UnavailableError("down")))
        lab.work()
    assert "since it is failed" in lab.refusal(404, "GET", f"/miso/{job}")

    monkeypatch.setattr(Trainer, "_pass", Mock(side_effect=AssertionError("trained again")))
    assert lab.call("POST", "/miso", (202,), json=body)["id"] == job
    lab.work()
    card = lab.call("GET", f"/miso/{job}")
    assert len(card["losses"]) == 1
    picture = lab.call("GET", f"/jobs/{job}/artifacts/{card['examples'][0]['image']}")
    assert picture.headers["content-type"] == "image/png"
