"""The dashboard in a real browser, on a real sweep. Every name holds markup."""

import re
from contextlib import contextmanager
from datetime import UTC, datetime
from xml.etree import ElementTree

import httpx2
import pandas
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.legibility import faults_of
from tests.processes import finish, start
from tools.fixtures.miniatures import (
    SMALL_SAMPLES,
    TINY_MISO,
    write_class_folders,
    write_dino_run,
    write_images_and_masks,
)

MARKUP = "<img src=x onerror=alert(1)>'\"&"
CONFIG = SMALL_SAMPLES | {"nuclei": {"decoder": "light", "light": {"steps": 2, "width": 4}}}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def sweep(platform, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    tiles = write_class_folders(folder / "tiles", {f"{MARKUP}a": 8, "b": 8})
    benchmarks = {f"{MARKUP}crc": tiles, "nuclei": write_images_and_masks(folder / "nuclei")}
    files = sorted(tiles.rglob("*.png"))
    rows = {"path": files, "label": [f.parent.name for f in files], "site": [MARKUP, "south"] * 8}
    pandas.DataFrame(rows).to_csv(folder / "sites.csv", index=False)
    benchmarks["few:few_shot"] = folder / "sites.csv"
    with platform.client() as client:
        run = client.run(f"{MARKUP}run")
        others = write_class_folders(folder / "luad", {"a": 8, "b": 8}, seed=1, patient="donor")
        run.set_suite(tiles, benchmarks, held_out={"luad": others}, config=CONFIG)
        for file in write_dino_run(folder / "run", [1, 2, 3]).iterdir():
            run.log_checkpoint(file.rename(file.with_name(MARKUP + file.name)), loss=1)
        for epoch, score in ((1, 0.9), (2, 0.1), (3, 0.1)):  # these decide the pick
            run.log_checkpoint(epoch=epoch, metrics={f"{name}_f1": score for name in "xyz"})
        miso = {"scenario": "EVP", "profile": "quick", "config": TINY_MISO}
        card = platform.http.post("/v1/miso", json=miso).json()["id"]
        worker = platform.start_worker("--pool", "cpu")
        run.wait()
        client.api.wait_for(client.api.job(card), lambda _: None)
        worker.terminate()
        worker.wait()
        yield run, card


@contextmanager
def signed_in(browser, platform, token):
    with browser.new_context(base_url=platform.url) as context:
        page, trouble = context.new_page(), []
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        for event in ("pageerror", "dialog"):
            page.on(event, trouble.append)
        page.on(
            "request", lambda r: r.url.startswith((platform.url, "data:")) or trouble.append(r.url)
        )
        page.goto("/jobs")
        page.get_by_label("Your token").fill("hp_wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("wrong or revoked")
        page.get_by_label("Your token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
        page.goto("/")
        yield page
        assert trouble == []


@pytest.fixture
def page(browser, platform):
    with signed_in(browser, platform, platform.token) as page:
        yield page


def pick_on(page, name):
    return page.locator(f"[data-pick={name}] .figure")


def test_a_run_shows_the_apis_picks_and_switches_store_nothing(platform, sweep, page):
    run, _ = sweep
    picks, others = run.select().picks, run.select(ignore=["x_f1", "y_f1", "z_f1"]).picks
    recommended = run.select().recommended
    stored = platform.sql("SELECT count(*) FROM selections")
    assert page.evaluate("document.cookie") == ""
    page.get_by_role("link", name=run.name).click()
    for name, pick in picks.items():
        expect(pick_on(page, name)).to_have_text(f"Epoch {pick.epoch}")
    expect(page.locator(".chart.ready svg")).to_have_count(4)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download epoch").first.click()
    assert download.value.suggested_filename.endswith(f"epoch{recommended.epoch}.safetensors")

    for name in ("x_f1", "y_f1", "z_f1", "nuclei_aji"):
        (switch := page.get_by_role("checkbox", name=name)).uncheck()
        expect(page.locator("body[aria-busy]")).to_have_count(0)
        expect(switch).to_be_focused()
    expect(pick_on(page, "segmentation")).to_have_text("None")
    expect(page.locator("#tried")).to_contain_text("not the run's stored picks")
    expect(page.locator("#recommended")).not_to_contain_text("Use epoch")
    expect(pick_on(page, "all_round")).to_have_text(f"Epoch {others['classification'].epoch}")
    page.get_by_label("Raw values").check()
    expect(page.locator("#metrics .chart.ready[data-chart*=concat]")).to_be_visible()
    assert page.locator("#metrics svg").bounding_box()["height"] > 200
    with page.expect_download() as download:
        page.get_by_role("link", name="SVG").first.click()
    assert f"{MARKUP}crc_f1"[:20] in "".join(
        ElementTree.parse(download.value.path()).getroot().itertext()
    )
    assert platform.sql("SELECT count(*) FROM selections") == stored


def test_cards_and_datasets_say_what_they_are(sweep, page):
    for path in ("/miso", f"/miso/{sweep[1]}"):
        page.goto(path)
        for fact in ("Seed", str(datetime.now(UTC).year), "its figures are optimistic"):
            expect(page.locator("main")).to_contain_text(fact)


def test_a_checkpoint_shows_its_picks_every_vote_and_its_methods_charts(sweep, page):
    page.goto(f"/runs/{sweep[0].id}/checkpoints/1")
    expect(page.locator("#picks")).to_contain_text("The paper's all-round pick")
    expect(page.locator("#votes")).to_contain_text(
        re.compile(r"rankme.*x_f1\s*0.9000 reported", re.S)
    )
    expect(page.locator("main")).to_contain_text(re.compile(r"south \(\d+\)"))
    for title in ("few: By the number of examples", "few: By site"):
        section = page.locator("section", has=page.get_by_role("heading", name=title))
        expect(section.locator(".chart.ready svg")).to_be_visible()


def paths_of(run, card):
    own = [f"/runs/{run.id}", f"/runs/{run.id}/checkpoints/1", f"/compare?run={run.id}"]
    return [*own, "/datasets/1", "/jobs/2", f"/miso/{card}", f"/runs/{run.id}/charts/metrics.svg"]


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1280, "light")])
def test_every_page_keeps_names_as_text_and_is_legible(sweep, page, width, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 700})
    for path in [
        *paths_of(*sweep)[:-1],
        "/",
        "/datasets",
        "/datasets/2",
        "/jobs",
        "/miso",
        "/tokens",
        "/docs",
    ]:
        assert page.goto(path).status == 200
        expect(page.locator(".chart:not(.ready)")).to_have_count(0)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)"), path
        assert faults_of(page) == [], path
        assert page.locator("[onerror]").count() == 0
        ink = page.evaluate("getComputedStyle(document.body).color.match(/\\d+/)[0]")
        assert (int(ink) > 128) == (scheme == "dark")
        if path.startswith(("/runs", "/compare", "/jobs", "/datasets/1")):
            assert MARKUP in page.locator("main").text_content()


def test_another_team_reaches_nothing_and_another_site_changes_nothing(platform, sweep, browser):
    run, card = sweep
    with signed_in(
        browser, platform, platform.admin("token", "--team", "colon", "--role", "admin")
    ) as page:
        route = f"/v1/runs/{run.id}/checkpoints/1"
        for path in [
            *paths_of(run, card),
            f"{route}/weights",
            f"{route}/artifacts/nuclei/overlay-1.png",
        ]:
            assert page.request.get(path).status == 404, path
        assert page.request.post("/jobs/1/retry").status == 404
        for path in ("/", "/datasets", f"/jobs?run={run.id}", "/miso"):
            assert 'class="empty"' in page.request.get(path).text()

        form = {"form": {"name": "new", "role": "admin"}}
        for foreign in ({"Origin": "http://elsewhere.example"}, {"Sec-Fetch-Site": "same-site"}):
            assert page.request.post("/tokens", headers=foreign, **form).status == 403
        assert page.request.post("/v1/tokens", data=form["form"]).status == 401
        page.goto("/tokens")
        page.get_by_label("Who or what uses it").fill(MARKUP)
        page.get_by_role("button", name="Make a token").dblclick()
        token = page.locator("#token").text_content()
        again = page.request.post("/tokens", form={"name": MARKUP, "role": "reader"})  # a reload
        assert (again.status, "no other was made" in again.text()) == (409, True)
        expect(page.locator("#me")).to_have_text("Team colon, admin")
        me = {"headers": {"Authorization": f"Bearer {token}"}}
        identity = platform.http.get("/v1/me", **me).json()
        assert (identity["team"], identity["role"]) == ("colon", "reader")
        page.goto("/tokens")
        page.get_by_label(f"Revoke {MARKUP}").click()
        assert platform.http.get("/v1/me", **me).status_code == 200
        page.get_by_role("button", name="Yes, revoke it").click()
        expect(page.get_by_text("Revoked on")).to_be_visible()
        assert platform.http.get("/v1/me", **me).status_code == 401
        last_admin = page.locator("form[action$=revoke]").get_attribute("action")
        assert "last admin" in page.request.post(last_admin).text()


def test_the_keyboard_reaches_every_control_and_works_a_what_if(sweep, page):
    page.goto(f"/runs/{sweep[0].id}")
    expect(page.locator(".chart:not(.ready)")).to_have_count(0)
    controls = page.locator(":is(a[href], button, summary, input:not([type=hidden])):visible")
    page.evaluate("addEventListener('focusin', event => event.target.dataset.reached = 1)")
    for _ in range(controls.count() + page.locator(".scroll").count()):
        page.keyboard.press("Tab")
    assert (
        controls.evaluate_all("all => all.filter(e => !e.dataset.reached).map(e => e.outerHTML)")
        == []
    )
    page.get_by_role("checkbox", name="x_f1").focus()
    page.keyboard.press("Space")
    expect(page.locator("#tried")).to_contain_text("without x_f1")


def test_rows_stay_under_the_pointer_and_a_slow_click_counts(platform, page):
    def queued(seed):
        body = {"scenario": "MD", "config": {"seed": seed}, "pool": "gpu"}
        return platform.http.post("/v1/miso", json=body).json()["id"]

    def after_a_refresh():
        for _ in range(2):  # the second is asked for when the first has been shown
            with page.expect_response("**/jobs"):
                pass

    first, second = queued(1), queued(2)
    page.goto("/jobs")
    button = page.get_by_role("button", name=f"Cancel job {second}")
    page.locator(f"[data-job='{second}'] th").hover()
    place, third = button.bounding_box(), queued(3)
    platform.http.post(f"/v1/jobs/{first}/cancel")
    expect(page.locator(f"[data-job='{first}'] [data-state]")).to_contain_text("cancelled")
    assert button.bounding_box() == place
    button.hover()
    page.mouse.down()
    platform.http.post(f"/v1/jobs/{third}/cancel")
    after_a_refresh()
    page.mouse.up()
    expect(page.locator("#state")).to_contain_text("cancelled")
    assert page.url.endswith(f"/jobs/{second}")


def test_a_job_waits_is_cancelled_and_retried_and_finishes_without_a_reload(platform, page):
    body = {"scenario": "FM", "profile": "quick", "config": TINY_MISO, "pool": "cpu"}
    job = platform.http.post("/v1/miso", json=body).json()["id"]
    page.goto("/jobs")
    expect(page.locator(f"[data-job='{job}']")).to_contain_text("No worker serves the cpu pool")
    for action, state in (("Cancel", "cancelled"), ("Retry", "queued")):
        page.get_by_role("button", name=f"{action} job {job}").click()
        expect(page.locator("#state")).to_contain_text(state)
    page.evaluate("window.isTheSamePage = true")
    platform.start_worker()
    expect(page.locator("#state")).to_contain_text("done")
    assert page.evaluate("window.isTheSamePage")


def test_a_report_works_offline_and_has_tiles_only_on_request(platform, sweep, browser, tmp_path):
    run, _ = sweep
    for flags, pictures in ((["--charts", tmp_path], False), (["--overlays"], True)):
        file = tmp_path / "report.html"
        finish(
            start("report", run.name, "-o", file, *flags, url=platform.url, token=platform.token)
        )
        with browser.new_context(offline=True) as context:
            (page := context.new_page()).goto(file.as_uri())
            expect(pick_on(page, "all_round")).to_have_text("Epoch 1")
            assert page.get_by_role("heading", level=1).text_content() == run.name
            drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
            assert (all(drawn[:4]), any(drawn[4:]), len(drawn) >= 4) == (True, pictures, True)
            assert "histopick export" in page.locator("#recommended").text_content()
    assert Image.open(tmp_path / "grid.png").width > 1000


@pytest.mark.parametrize(("wanted", "reached"), [("/jobs?state=done",) * 2, ("//a.invalid", "/")])
def test_signing_in_leads_back_to_the_link_on_this_host(platform, wanted, reached):
    asked = httpx2.get(f"{platform.url}/jobs?state=done", trust_env=False).headers["location"]
    assert asked == "/sign-in?to=%2Fjobs%3Fstate%3Ddone"
    reply = platform.http.post("/sign-in", params={"to": wanted}, data={"token": platform.token})
    assert reply.headers["location"] == reached
