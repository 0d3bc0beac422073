"""`histopick miso`"""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from histopick._utils.text import number
from histopick.errors import HistopickError
from histopick.evaluation.methods import command_table
from histopick.schemas.common import from_reply
from histopick.schemas.jobs import JobInfo
from histopick.schemas.miso import (
    BEST_RULE_CAVEAT,
    MisoRequest,
    Network,
    ReportCard,
    Scenario,
    Summary,
    miso_settings,
)
from histopick.schemas.readings import ReadOptions
from histopick.schemas.settings import Profile
from histopick.schemas.suites import BranchName
from histopick_cli import options
from histopick_cli.terminal import TerminalReporter, print_result, print_table, say

app = options.group("Test a patch classifier and its explanations on generated megapixel images.")

ScenarioName = Annotated[
    Scenario, typer.Option(case_sensitive=False, help="What tells the two classes apart.")
]
ProfileName = Annotated[Profile, typer.Option(help="quick has small images and a small network.")]
Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
]
Images = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="Your bitmaps or, for MISO-2, your images of two classes."),
]
Seed = Annotated[int | None, typer.Option(help="The seed of the generated images. By default, 0.")]
MOST_WORKERS = 4  # each holds a few copies of an image


@app.command()
def generate(
    scenario: ScenarioName,
    output: Output,
    profile: ProfileName = "paper",
    images: Images = None,
    group_regex: options.GroupRegex = None,
    seed: Seed = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Write a scenario's images, the masks of their salient objects, and a manifest."""
    from histopick.miso.generator import Generator, write_images
    from histopick.miso.sources import find_sources

    settings = miso_settings(scenario, profile, _overrides(config, seed))
    generator = Generator(settings, find_sources(settings, images, group_regex))
    with TerminalReporter().task("Generating", 1) as progress:
        count = write_images(generator, output, MOST_WORKERS, progress.advance)
    print_result(as_json, {"images": count, "folder": output}, f"Wrote {count} images to {output}.")


@app.command()
def run(
    scenario: ScenarioName,
    output: Output,
    profile: ProfileName = "paper",
    model: Annotated[
        str | None,
        typer.Option(
            help="vgg_att (the default), vgg19, or a checkpoint to use as a frozen encoder."
        ),
    ] = None,
    branch: Annotated[
        BranchName, typer.Option(help="Which encoder of a --model checkpoint.")
    ] = "student",
    images: Images = None,
    group_regex: options.GroupRegex = None,
    seed: Seed = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Train a model on a scenario, and write its report card."""
    from histopick.checkpoints.discovery import find_one_checkpoint
    from histopick.client.weights import prepare_weights
    from histopick.miso import PAGE, write_card
    from histopick.miso.sources import find_sources

    is_network = model in get_args(Network)
    overrides = _overrides(config, seed) | ({"network": model} if is_network else {})
    sources = find_sources(miso_settings(scenario, profile, overrides), images, group_regex)
    request: dict[str, Any] = {"scenario": scenario, "profile": profile, "config": overrides}
    output.mkdir(parents=True, exist_ok=True)  # fails before the work
    with options.connect() as client:
        api = client.api
        if model and not is_network:
            file = find_one_checkpoint(model)
            weights = prepare_weights(api, file, ReadOptions(), is_for_a_run=False)
            for warning in weights.reading.warnings():
                api.reporter.note(warning)
            request |= {"weights": weights.digest, "model": file.label, "branch": branch}
        request["images"] = [
            {
                "name": s.name,
                "digest": api.transfers.put_file(s.path),
                "label": s.label,
                "subject": s.subject,
            }
            for s in sources
        ]
        job = api.http.fetch(JobInfo, "POST", "/miso", MisoRequest.checked(request))
        with api.reporter.task(job.title, 1) as progress:
            job = api.wait_for(job, progress.update)
        if job.state != "done":
            raise HistopickError(f"Job {job.id}: {job.error or 'cancelled.'}")
        route = f"/jobs/{job.id}/artifacts"
        pictures = {name: api.http.send("GET", f"{route}/{name}").content for name in job.artifacts}
    write_card(card := from_reply(ReportCard, job.result), pictures, output)
    print_result(as_json, card, _print_card)
    if not as_json:
        say(f"\nThe whole report card, with its pictures, is {output / PAGE}.")


def _overrides(config: Path | None, seed: int | None) -> dict[str, Any]:
    return command_table(config, "miso") | ({} if seed is None else {"seed": seed})


def _print_card(card: ReportCard) -> None:
    say(f"MISO {card.settings.scenario}: {card.model}, seed {card.settings.seed}\n", "bold")
    rankings = {"patches": card.patch, f"images, by {card.image.rule}": card.image}
    rows = (
        [name, *(number(getattr(r, k)) for k in ("auroc", "auprc", "ap"))]
        for name, r in rankings.items()
    )
    print_table(["", "AUROC", "AUPRC", "AP"], rows)
    say(f"{BEST_RULE_CAVEAT}\n")
    names = dict.fromkeys(name for statistics in card.maps.values() for name in statistics)
    print_table(
        ["", *map(str.upper, card.maps)],
        ([name, *(_cell(row.get(name)) for row in card.maps.values())] for name in names),
    )
    for warning in card.warnings:
        say(f"Warning: {warning}", "yellow")


def _cell(summary: Summary | None) -> str | None:
    return f"{summary.mean:.3f} ± {summary.interval:.3f}" if summary and summary.images else None
