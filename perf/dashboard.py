"""How long a run's page and the list take to draw as they grow, and a report's size."""

import subprocess

import numpy as np
from playwright.sync_api import Page

from perf.timing import ratios, seconds
from tools.browser import chromium
from tools.folders import scratch_home
from tools.servers import running_servers
from tools.stack import HISTOPICK, Platform
from tools.targets import report

METRICS = [
    "rankme",
    "lidar",
    "alpha_req",
    *(f"{n}_f1" for n in "abcde"),
    *(f"{n}_aji" for n in "fghi"),
]


def table(epochs: int) -> dict:
    random, time = np.random.default_rng(0), np.linspace(0, 1, epochs)
    columns = {
        m: 0.8 - 0.2 * (time - random.random()) ** 2 + random.normal(0, 0.005, epochs)
        for m in METRICS
    }
    columns["loss"] = 9 - time
    return {"epochs": list(range(epochs)), "columns": {m: v.tolist() for m, v in columns.items()}}


def open_lab(platform: Platform, page: Page, runs: int) -> None:
    token = platform.admin("token", "--team", "lab", "--role", "writer")
    platform.start_api()
    page.context.set_extra_http_headers({"Authorization": f"Bearer {token}"})
    for number, epochs in enumerate((50, 500), start=1):
        page.request.post(f"{platform.url}/v1/runs", data={"name": f"run of {epochs}"})
        page.request.post(f"{platform.url}/v1/runs/{number}/metrics", data=table(epochs))
    platform.servers.sql(
        "INSERT INTO runs (team_id, name, visibility, warnings, expects_more) "
        f"SELECT 1, n::text, 'team', '[]', false FROM generate_series(3, {runs}) n; ANALYZE",
        platform.variables["HISTOPICK_S3_BUCKET"],
    )
    page.context.add_cookies([{"name": "histopick_token", "value": token, "url": platform.url}])


def draw(page: Page, url: str) -> None:
    """Until the last chart is drawn."""
    page.goto(url)
    page.locator("body[data-drawn]").wait_for()


with scratch_home() as folder, running_servers() as servers, chromium() as browser:
    for name in "ab":
        (folder / name).mkdir()
    with Platform(servers, folder / "a") as few, Platform(servers, folder / "b") as many:
        first, second = browser.new_page(), browser.new_page()
        open_lab(few, first, 100)
        open_lab(many, second, 10_000)
        short, long = (lambda n=n: draw(first, f"{few.url}/runs/{n}") for n in (1, 2))
        short()
        report("A run of 500 checkpoints, over one of 50", ratios(long, short, 9), at_most=1.5)
        report(
            "A run of 500 checkpoints, drawn", [seconds(long) for _ in range(5)], " s", at_most=1
        )
        draw(second, many.url)
        measured = ratios(lambda: draw(second, many.url), lambda: draw(first, few.url), 9)
        report("The list of 10,000 runs, over that of 100", measured, at_most=1.5)

    columns = {"epoch": range(500), **table(500)["columns"]}
    np.savetxt(
        folder / "t.csv",
        np.transpose([*columns.values()]),
        delimiter=",",
        header=",".join(columns),
        comments="",
    )
    subprocess.run([*HISTOPICK, "report", folder / "t.csv", "-o", folder / "r.html"], check=True)
    report("Their report", [(folder / "r.html").stat().st_size / 1e6], " MB", at_most=2)
