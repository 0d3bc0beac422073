"""A chosen encoder as files, with a card of how it was chosen."""

import os
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from histopick._utils.files import as_path
from histopick._utils.markup import markdown, markdown_table
from histopick._utils.text import counted, listed, number, signed
from histopick.checkpoints.canonical import AVERAGE_OF
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.checkpoints.discovery import AVERAGE_PREFIX, find_one_checkpoint
from histopick.checkpoints.opening import open_stored
from histopick.client import Client
from histopick.client.rescoring import heads_in_stored_weights
from histopick.client.weights import reader_of, resolver, stored_checkpoint
from histopick.encoders.export import FILES
from histopick.encoders.export import export as write_export
from histopick.errors import InputError
from histopick.schemas.common import Axis, Notice
from histopick.schemas.runs import RunInfo
from histopick.schemas.selections import (
    AliasName,
    Pick,
    Recommendation,
    Selection,
    SelectionRequest,
)
from histopick.schemas.settings import EncoderSettings
from histopick.selection.summary import Summary
from histopick.workflows.selection import connected


class Exported(BaseModel):
    epoch: int | None  # None for an average
    axis: Axis = "epoch"
    files: list[Path]


def export(
    run: str,
    output: str | os.PathLike[str],
    *,
    pick: AliasName = "recommended",
    epoch: int | None = None,
    smooth: bool = False,
    client: Client | None = None,
) -> Exported:
    """Save one of a run's encoders for its own library, with a model card.

        >>> done = histopick.export("luad", "model")
        >>> sorted(file.name for file in done.files)
        ['README.md', 'config.json', 'model.safetensors']

    Args:
        run: The run's name, or an average such as `avg:RUN@10..20`.
        output: A folder.
        pick: `recommended`, or the paper's `all_round`, `classification` or `segmentation`.
        epoch: This checkpoint, and not a pick.
        smooth: Make the paper's picks from denoised curves.
        client: By default, one for `HISTOPICK_URL` or else for this machine's home.
    """
    if pick not in get_args(AliasName):
        raise InputError(f"There is no pick {pick!r}. The picks are {listed(get_args(AliasName))}.")
    if epoch is not None and not str(epoch).isdecimal():
        raise InputError(f"The epoch must be a whole number from 0, and is {epoch!r}.")
    output = Path(as_path(output, "The output"))
    config = output / "config.json"
    is_ours = config.is_file() and b'"histopick"' in config.read_bytes()
    if not is_ours and (taken := [name for name in FILES if (output / name).exists()]):
        raise InputError(f"{output} has a {taken[0]} of its own. Give a new folder.")
    is_an_average = isinstance(run, str) and run.startswith(AVERAGE_PREFIX)
    if is_an_average and epoch is not None:
        raise InputError(f"{run} is one model, so it takes no epoch.")
    with connected(client) as client:
        if is_an_average:
            done = _export_average(client, run, output)
        else:
            done = _export_checkpoint(client, run, output, pick, epoch, smooth)
        if is_ours:
            client.api.reporter.note(f"The earlier export in {output} was replaced.")
    return done


def _export_checkpoint(
    client: Client, run: str, output: Path, pick: AliasName, epoch: int | None, smooth: bool
) -> Exported:
    run_id = client.run(run, create=False).id
    request = SelectionRequest.checked(
        {"run": run_id, "smooth": smooth, "allow_empty": epoch is not None}
    )
    selection, info = client.api.select(request), client.api.run_info(run_id)
    if epoch is None:
        if (chosen := selection.choices().get(pick)) is None:
            remedy = "Leave out --pick" if selection.recommended else "Wait for scores"
            raise InputError(f"Run {run} has no {pick} pick. {remedy}, or see `histopick select`.")
        if (recommended := selection.recommended) and recommended.epoch != chosen.epoch:
            client.api.reporter.note(
                f"This is the paper's {pick} pick. For {info.at(recommended.epoch)}, "
                "which is recommended, leave out --pick."
            )
        if selection.provisional:
            client.api.reporter.note("The pick is provisional: scores are still due.")
        epoch = chosen.epoch
    file = stored_checkpoint(client.api, run, str(epoch))
    reading = client.api.checkpoint(run_id, int(epoch)).reading
    branch = open_stored(file.path, file.label, reader_of(info)).branch(
        "student"
    )  # or its only one
    if correction := heads_in_stored_weights(client.api, info):
        branch = branch.overridden(EncoderSettings.checked(correction))
        selection.notices.append(
            Notice(
                "wrong_heads",
                f"This model has {correction['heads']} attention heads, and is exported so. But "
                "it was scored and chosen with another number. Evaluate the run again.",
            )
        )
        client.api.reporter.note(selection.warnings[-1])
    card = provenance(info, selection, pick, int(epoch), branch.name)
    files = write_export(branch, output, card, reading.prefix_positions if reading else None)
    return Exported(epoch=epoch, axis=info.axis, files=files)


def _export_average(client: Client, source: str, output: Path) -> Exported:
    file = find_one_checkpoint(source, resolver(client.api))
    checkpoint = read_checkpoint(file.path, file.label)
    branch, count = checkpoint.branch("student"), (checkpoint.origin or {})[AVERAGE_OF]
    for warning in (warnings := checkpoint.reading.warnings()):
        client.api.reporter.note(warning)
    facts = [
        f"This is the mean of the {branch.name}'s weights in {count} checkpoints.",
        "The average's scores may differ from theirs. `histopick compare` measures them.",
    ]
    card = f"# {markdown(file.label)}\n\n{' '.join(facts)}\n" + "".join(
        f"\n- {markdown(w)}\n" for w in warnings
    )
    return Exported(epoch=None, files=write_export(branch, output, card))


def provenance(run: RunInfo, selection: Selection, name: AliasName, epoch: int, branch: str) -> str:
    axis, choice, recommended = selection.axis, selection.choices().get(name), selection.recommended
    if choice and choice.epoch == epoch:
        facts = _reasons(selection, name, choice, branch)
        scores = _gains(selection, choice)
    else:
        facts = [f"This is the {branch} of a checkpoint that was asked for by number."]
        facts += [f"The {name} pick is {axis} {choice.epoch}."] if choice else []
        values = {name: selection.value(name, epoch) for name in selection.metrics()}
        rows = ((name, number(value)) for name, value in values.items() if value is not None)
        scores = markdown_table(["Metric", f"This {axis}"], rows)
    headline = ""
    if recommended:
        which = (
            "this checkpoint"
            if recommended.epoch == epoch
            else f"{axis} {recommended.epoch} instead"
        )
        headline = f"**histopick recommends {which}.** "
        headline += markdown(" ".join(Summary(selection).grounds)) + "\n"
    protocols = (
        (e.name, e.protocol.method, e.dataset, e.protocol.digest[:12]) for e in run.evaluations
    )
    parts = [
        f"# {markdown(run.name)}, {axis} {epoch}\n",
        headline,
        markdown(" ".join(filter(None, facts))) + "\n",
        scores,
        markdown_table(["Evaluation", "Method", "Dataset", "Protocol"], protocols)
        if run.evaluations
        else "",
        "".join(f"- {markdown(warning)}\n" for warning in selection.warnings),
    ]
    return "\n".join(filter(None, parts))


def _reasons(
    selection: Selection, name: AliasName, choice: Recommendation | Pick, branch: str
) -> list[str]:
    axis, epochs = selection.axis, selection.table["epoch"]
    sure, rule = None, ""
    if isinstance(choice, Pick):
        sure = choice.confidence
        rule = ", by the paper's dual-metric algorithm"
        rule += " on smoothed curves" if selection.smooth else ""
    return [
        f"This is the {name} pick among {counted(len(epochs), 'checkpoint')}{rule}.",
        f"It is the {branch} of {choice.file or f'{axis} {choice.epoch}'}.",
        f"The profile was {selection.profile}." if selection.profile else "",
        "The pick was provisional." if selection.provisional else "",
        f"Its chance of being chosen again is {sure.chance:.0%}." if sure else "",
        *selection.notes,
    ]


def _gains(selection: Selection, choice: Recommendation | Pick) -> str:
    if isinstance(choice, Pick):
        intervals = choice.confidence.gain if choice.confidence else {}
        title = "Gain, 95% interval"
        gains = {name: " to ".join(map(signed, ends)) for name, ends in intervals.items()}
    else:
        title, gains = "Expected gain", {name: signed(gain) for name, gain in choice.trades.items()}
    epochs = choice.epoch, choice.final_epoch
    rows = [
        (name, *(number(selection.value(name, epoch)) for epoch in epochs), gains.get(name, "-"))
        for name in selection.voters() + selection.held_out()
    ]
    header = ["Metric", f"This {selection.axis}", selection.at(choice.final_epoch).title(), title]
    width = 2 if choice.epoch == choice.final_epoch else 4
    return markdown_table(header[:width], (row[:width] for row in rows))
