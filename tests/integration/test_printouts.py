"""What the commands and the pages say, where a wrong word would mislead."""

import html
import logging
import re

import httpx2

import histopick
from histopick.render.charts.figures import of_sites
from histopick.schemas.selections import Estimate
from histopick.selection.run_set import differences
from histopick.selection.summary import estimate
from histopick_store.web import TOKEN_COOKIE
from tools.fixtures.miniatures import timm_vit, write_dino_run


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


def test_directions_and_missing_votes_are_marked_wherever_a_column_is_named(
    cli, client, visit, tiles, tmp_path
):
    rows = [f"{n},{0.8 - n / 100},{4 + n}" for n in range(1, 10)]
    (table := tmp_path / "t.csv").write_text("\n".join(["epoch,crc_f1,age_mae", *rows]))
    cli("metrics", "import", "aged", table)
    printed, title = cli("select", "aged").out, "age_mae (lower is better)"
    assert re.search(rf"Expected changes: crc_f1 \+0\.0\d+, {re.escape(title)} -[78]\.", printed)
    assert "age_mae (reported, lower is better)" in cli("compare", "aged").out
    assert title in str(histopick.select("aged").plot().spec)
    page = visit().get(f"/runs/{client.run('aged').id}").text
    assert title in page.partition("data-chart")[2]
    assert "mae (lower is better)</th>" in page

    (other := tmp_path / "c.toml").write_text("repeats = 1")
    cli("dataset", "add", "coarse", tiles, "--mpp=2")
    run = write_dino_run(tmp_path / "run", [1, 2])
    cli(
        "evaluate",
        run,
        "--run=fine",
        "--mpp=0.5",
        f"--benchmark=a={tiles}",
        "--benchmark=b=coarse",
        "--config",
        other,
    )
    assert re.search(r"a_f1 +b_f1 \(no vote\)", cli("compare", "fine").out)
    page = visit().get(f"/runs/{client.run('fine').id}/checkpoints/1").text
    assert ("b (no vote)" in page, "sums the test items of all repeats" in page) == (True, True)


def test_a_what_if_is_kept_by_its_links(cli, visit, client, tmp_path):
    rows = [f"{n},{0.5 + n / 100},{0.9 - n / 20}" for n in range(1, 10)]
    (table := tmp_path / "t.csv").write_text("\n".join(["epoch,crc_f1,monuseg_aji", *rows]))
    cli("metrics", "import", "iffy", table)
    browser, run = visit(), client.run("iffy")
    assert run.select().recommended.epoch == 1
    page = browser.get(f"/runs/{run.id}?shown=monuseg_aji&shown=crc_f1&vote=crc_f1").text
    ninth, results = (
        html.unescape(re.search(f'href="({start}[^"]*)"', page)[1])
        for start in (r"/runs/\d+/checkpoints/9", "/compare")
    )
    followed = browser.get(ninth).text
    assert ("without monuseg_aji" in followed, ">Recommended</span>" in followed) == (True, True)
    assert f'href="/runs/{run.id}?shown=monuseg_aji"' in followed
    assert re.search(r">recommended</td>\s*<td[^>]*>9<", browser.get(results).text)


def test_a_new_team_is_told_where_the_data_is(cli, client, visit):
    client.run("somebody's")
    assert "--team local" in cli("admin", "token", "--team=lung", "--role=reader").err
    assert [
        "belong to the team local" in visit(team="lung").get(p).text for p in ("/", "/datasets")
    ] == [True] * 2
    assert visit().get("/v1/me").json()["note"] is None


def test_cards_of_other_settings_are_told_apart(client, visit):
    for shapes in (2, 3):
        body = {"scenario": "EVP", "pool": "gpu", "config": {"shapes": shapes}}
        assert (
            (browser := visit())
            .post(
                "/v1/miso",
                json=body,
                headers={"Authorization": f"Bearer {browser.cookies[TOKEN_COOKIE]}"},
            )
            .is_success
        )
    assert re.findall(r"shapes = (\d)", browser.get("/miso").text) == ["3", "2"]


def test_sites_have_their_counts_and_thinned_dots_are_owned_up_to(visit, client):
    chart = of_sites("f1", {"north": 1.0, "south": 0.5}, {"north": 1, "south": 1200})
    assert [name for name, *_ in chart.points] == ["south (1,200)", "north (1)"]
    run = client.run("dense")
    for epoch in range(60):
        run.log_checkpoint(epoch=epoch, metrics={"rankme": epoch, "f1": epoch / 100})
    run.metrics()
    assert "only some are drawn" in visit().get(f"/runs/{run.id}").text
