"""`histopick compare`"""

import csv
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from histopick.encoders.discovery import STORED
from histopick.errors import InputError, NotFoundError
from histopick.schemas.comparisons import Comparison, Estimate
from histopick.wording import markdown, markdown_table
from histopick_cli import options
from histopick_cli.conclusion import settle
from histopick_cli.terminal import exit_with, print_json, print_table, say

if TYPE_CHECKING:
    from histopick.client import Client

LEGEND = (
    "In brackets: 95% bootstrap intervals over the test set. A dash is no score. "
    "Benchmark scores at a pick are optimistic, since they chose it; held-out ones are not."
)


def compare(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="Runs, and reference models: hf:OWNER/NAME, random:MODEL or a path.",
        ),
    ],
    form: Annotated[Literal["text", "csv", "markdown"], typer.Option("--format")] = "text",
    as_json: options.Json = False,
) -> None:
    """Set recommendations, picks, final checkpoints and reference models side by side.

    A reference model is evaluated on the first run's benchmarks and held-out tasks.
    """
    with options.connect() as client:
        runs = {source: _run_id(client, source) for source in sources}
        first = next(filter(None, runs.values()), None)
        if first is None:
            raise InputError("Name a run too, whose suite the reference models are evaluated on.")
        ids, problems = [], list[str]()
        for source, run in runs.items():
            ids.append(run or _reference(client, source, first, problems))
        reply = client.api.http.send("GET", "/comparison", params={"run": ids})
        comparison = Comparison.model_validate_json(reply.content)
        if form == "csv" and not as_json:
            for warning in comparison.warnings:
                client.api.reporter.note(warning)
    printers = {"text": _print_text, "csv": _print_csv, "markdown": _print_markdown}
    (print_json if as_json else printers[form])(comparison)
    exit_with(problems)


def _run_id(client: "Client", source: str) -> int | None:
    """None for a reference model."""
    if source.startswith(("hf:", "random:")) or STORED.fullmatch(source):
        return None
    with suppress(InputError):
        return client.api.run(source).id
    if not Path(source).exists():
        raise NotFoundError(f"{source} is neither a run nor a model. See `histopick run list`.")
    return None


def _reference(client: "Client", source: str, like: int, problems: list[str]) -> int:
    from histopick.client.sweep import Sweep, default_run_name
    from histopick.encoders.discovery import find_one_checkpoint

    api, info = client.api, client.api.run_info(like)
    if info.suite is None or not info.suite.tasks():
        raise InputError(f"Run {info.name} has no benchmarks to evaluate {source} on.")
    sweep = Sweep(api, [find_one_checkpoint(source)])
    if (saved := next(sweep.epochs(), None)) is None:
        raise InputError(sweep.problems[0])
    run = client.run(f"reference-{default_run_name(source)}")
    # It keeps its own pixel statistics and pooling, and is judged at every magnification.
    config = {key: value for key, value in info.suite.config.items() if key != "encoder"}
    config |= {"pool": info.pool, "precision": info.precision, "repeats": info.repeats}
    changes: dict[str, object] = {"tiles": None, "mpp": [], "budget": 0, "config": config}
    suite = info.suite.model_copy(update=changes)
    if not info.own:
        suite = suite.renamed(
            {n: f"{info.team}/{n}" for n in suite.dataset_names() if "/" not in n}
        )
    api.put_suite(run.id, suite)
    api.put_checkpoint(run.id, 0, saved.update.model_copy(update={"replace": True}))
    problems += settle(client, run)[1]
    return run.id


def _cells(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    def cell(estimate: Estimate | None) -> str:
        if estimate is None:
            return "-"
        interval = "" if estimate.low is None else f" [{estimate.low:.3f}, {estimate.high:.3f}]"
        return f"{estimate.value:.3f}{interval}"

    names = [column.name for column in comparison.columns]
    return ["run", "pick", comparison.axis_title(), *names], [
        [row.run, row.pick, "-" if row.pick == "reference" else str(row.epoch)]
        + [cell(row.scores.get(name)) for name in names]
        for row in comparison.rows
    ]


def _print_text(comparison: Comparison) -> None:
    print_table(*_cells(comparison))
    say(f"\n{LEGEND}")
    for warning in comparison.warnings:
        say(f"Warning: {warning}", "yellow")


def _print_markdown(comparison: Comparison) -> None:
    paragraphs = map(markdown, (LEGEND, *comparison.warnings))
    print(markdown_table(*_cells(comparison)), "\n\n".join(paragraphs), sep="\n")


def _print_csv(comparison: Comparison) -> None:
    from histopick.tables.writing import as_text

    names, ends = (
        [c.name for c in comparison.columns],
        {"value": "", "low": "_low", "high": "_high"},
    )
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["run", "pick", "epoch", *(as_text(n + e) for n in names for e in ends.values())]
    )
    for row in comparison.rows:
        values = [getattr(row.scores.get(name), key, None) for name in names for key in ends]
        writer.writerow([as_text(row.run), row.pick, row.epoch, *values])
