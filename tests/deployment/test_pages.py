"""The pages in a browser, through the proxy of the Compose deployment."""

import re

import httpx2
import numpy as np
import pytest
from playwright.sync_api import expect

import histopick
from tests.legibility import faults_of
from tests.processes import finish, start
from tools.fixtures import miniatures as small

LONG = "luad_vit_large_patch14_reg4_dinov2_lr3e-4_wd0.04_batch2048"
EPOCHS = np.arange(1, 31)
expect.set_options(timeout=30_000)


def curves(seed):
    random = np.random.default_rng(seed)
    names = [f"{LONG}_{end}_f1" for end in ("seed0", "seed1")] + [
        "monuseg_aji",
        "sites_ri",
        "rankme",
        "lidar",
    ]
    table = {
        name: 0.8
        - seed / 100
        - (EPOCHS / 60 - random.uniform(0.1, 0.4)) ** 2
        + random.normal(0, 0.002, 30)
        for name in names
    }
    return table | {"loss": 9 - EPOCHS / 9, "held_out_luad_auc": 0.7 + EPOCHS / 999}


@pytest.fixture(scope="module")
def lab(hosts, tmp_path_factory):
    host = hosts("compose")
    with (
        pytest.MonkeyPatch.context() as patch,
        httpx2.Client(base_url=f"{host.url}/v1", trust_env=False, timeout=60) as host.http,
    ):
        patch.setenv("HISTOPICK_HOME", str(tmp_path_factory.mktemp("home")))
        host.http.headers["Authorization"] = f"Bearer {host.token}"
        with histopick.Client(host.url, host.token) as host.client:
            yield host


def imported(lab, name, columns, **fields):
    count = len(next(iter(columns.values())))
    body = {
        "run": name,
        "epochs": [*range(1, count + 1)],
        "columns": {k: list(v) for k, v in columns.items()},
    }
    lab.http.post("/imports", json=body | fields).raise_for_status()
    return lab.client.run(name).id


@pytest.fixture
def page(browser, lab):
    with browser.new_context(base_url=lab.url) as context:
        (page := context.new_page()).goto("/")
        page.get_by_label("Your token").fill(lab.token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Runs")).to_be_visible()
        yield page


@pytest.fixture(scope="module")
def fourteen(lab):
    return [imported(lab, f"{LONG}_seed{n}", curves(n)) for n in range(14)]


@pytest.mark.parametrize("width", [390, 1280])
def test_long_names_and_many_runs_are_legible(lab, fourteen, page, width, tmp_path):
    page.set_viewport_size({"width": width, "height": 800})
    run, every = f"/runs/{fourteen[0]}", "&".join(f"run={n}" for n in fourteen)
    histopick.report(f"{LONG}_seed0", tmp_path / "one.html", client=lab.client)
    both = histopick.select([f"{LONG}_seed0", f"{LONG}_seed1"], client=lab.client)
    histopick.report(both, tmp_path / "two.html")
    reports = [(tmp_path / f"{name}.html").as_uri() for name in ("one", "two")]
    for path in (
        "/",
        run,
        f"{run}?raw=true",
        f"{run}/checkpoints/3",
        *reports,
        f"/compare?{every}",
    ):
        page.goto(path)
        expect(page.locator(".chart:not(.ready)")).to_have_count(0)
        assert faults_of(page) == [], path
    expect(page.locator("#verdict")).to_contain_text("Use epoch")
    for words in ("the 4 with the lowest scores are grey", "rankme", "loss", "seed0", "seed1"):
        expect(page.locator("#curves")).to_contain_text(words)


def test_like_is_compared_with_like(lab, page):
    first = {
        "crc_f1": [0.8, 0.9, None],
        "held_out_x_auc": [0.7, 0.721, 0.7],
        "held_out_loss": [1, 1, 1],
    }
    second = {"CRC F1": [70, 80], "Held-out X AUC": [70, 71.188], "held_out_loss": [2, 2]}
    runs = [imported(lab, "fractions", first), imported(lab, "percent", second, axis="step")]
    page.goto(f"/compare?run={runs[1]}&run={runs[0]}")
    assert page.locator("#runs .best").all_text_contents() == ["0.900", "0.721", "1.000"]
    expect(page.locator("#runs tbody tr").last).to_contain_text(
        re.compile(r"percent.*step 2.*0.800.*0.712", re.S)
    )
    expect(page.locator("#picks tr", has_text="Final").last).to_contain_text("0.900")
    titles = page.locator("#curves .role-title-text")
    expect(titles.filter(has_text="CRC F1")).to_have_count(2)  # one by epoch, and one by step

    page.goto("/")
    for name in ("fractions", "percent"):
        page.get_by_label("Search by name").fill(name)
        page.get_by_role("button", name="Show").click()
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare the ticked runs").click()
    expect(page.locator("#runs tbody tr")).to_have_count(2)


def test_unfinished_work_shows_and_a_download_is_what_was_scored(lab, page, tmp_path):
    tiles = small.write_class_folders(tmp_path / "tiles", {"common": 40, "rare": 3})
    config = {"pool": "cpu", "repeats": 1, "encoder": {"heads": 2}}
    (run := lab.client.run("stopped")).set_suite(
        benchmarks={"crc": tiles}, branch="teacher", config=config
    )
    files = sorted(small.write_dino_run(tmp_path / "run", [1, 2, 3]).iterdir())
    lab.http.put(f"/runs/{run.id}/checkpoints/1/weights", content=files[0].read_bytes())
    for file in files[1:]:
        run.log_checkpoint(file)
    lab.client.flush()
    lab.http.post(f"/jobs/{lab.client.api.jobs(run.id)[-1].id}/cancel")
    worker = lab.start("worker-cpu")
    run.wait()
    worker.kill()

    page.goto("/?search=stopped")
    page.get_by_role("link", name="1 job failed or cancelled").click()
    expect(page.locator("main > .notice").first).to_contain_text("Scoring was cancelled at epoch 3")
    expect(page.locator("main")).not_to_contain_text("the final checkpoint")
    expect(page.locator("#recommended")).to_contain_text(
        re.compile("of its teacher.*histopick export stopped", re.S)
    )
    page.get_by_role("link", name="the cancelled jobs").click()
    expect(page.get_by_role("button", name="Retry job")).to_be_visible()
    page.goto(f"/runs/{run.id}/checkpoints/3")
    expect(page.locator("#unfinished")).to_contain_text("cancelled at epoch 3")

    saved = {}
    for epoch in (1, 2):
        page.goto(f"/runs/{run.id}/checkpoints/{epoch}")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        download.value.save_as(
            saved.setdefault(epoch, tmp_path / download.value.suggested_filename)
        )
    assert (saved[1].name, saved[1].read_bytes()) == ("stopped-epoch1.pth", files[0].read_bytes())
    teacher = small.timm_vit(1002, num_heads=2)(small.IMAGES)
    small.assert_same(histopick.encoders.load(saved[2])(small.IMAGES), teacher)

    page.goto(
        f"/datasets/{lab.client.api.dataset(lab.client.api.run_info(run.id).evaluations[0].dataset).id}"
    )
    assert {*page.locator("figcaption").all_text_contents()} == {"common", "rare"}
    finish(start("dataset", "add", "few", tiles, "--max-tiles", 20, url=lab.url, token=lab.token))
    page.goto("/datasets")
    expect(page.locator("main")).to_contain_text("20 tiles (a sample of 43)")


def test_a_link_from_another_site_keeps_one_signed_in_and_a_reader_is_told_why_not(
    lab, page, tmp_path
):
    page.goto(f'data:text/html,<a href="{lab.url}/jobs">from an email</a>')
    page.get_by_role("link").click()
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    reader = lab.http.post("/tokens", json={"role": "reader"}).json()["token"]
    tiles = small.write_class_folders(tmp_path / "tiles")
    refusal = finish(start("dataset", "add", "x", tiles, url=lab.url, token=reader), 2)[1]
    assert "needs a token of the role writer; yours is reader" in refusal
