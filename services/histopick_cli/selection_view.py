"""A selection for a person to read: the paper's picks, caveats, and last the recommendation."""

import shlex

from histopick._utils.reporting import is_among
from histopick._utils.text import number, truncated_list
from histopick.render import Explanation
from histopick.schemas.selections import Pick, Selection
from histopick.selection.summary import (
    OF_LOSSES,
    OF_QUALITIES,
    Summary,
    lost_parts,
    qualities,
    remedies,
    what_changed,
)
from histopick_cli.terminal import TerminalReporter, print_table, say

MAX_ROWS = 60
ACROSS_RUNS = (
    "Each row is a run's recommended checkpoint, with its measured scores. The differences are "
    "in the mean of the smoothed scores, with paired intervals of 90% or more. `histopick compare` "
    "has those of the measured scores."
)


def print_selection(selection: Selection) -> None:
    summary = Summary(selection)
    if selection.runs:
        print_table(*summary.standings)
        say(f"\n{ACROSS_RUNS}")
        _print_caveats(selection, [])
    else:
        _print_run(selection, summary)
    if best := selection.recommended:
        if summary.alarm:
            say(f"\n{summary.alarm}", "bold yellow")
        say(f"\n{summary.headline}.", "bold green")
        for sentence in summary.grounds:
            say(sentence)
        if best.weights and not (best.file or best.is_lost or selection.model):
            words = ["histopick", "export", str(selection.run), "-o", "DIR"]
            say(f"To get its weights: {shlex.join(words)}")
    if summary.stopped and not (selection.problems or selection.runs):
        remedy = "See `histopick job list`, or evaluate again."
        say(f"\nUnfinished: {summary.stopped} {remedy}", "bold yellow")
    if selection.provisional:
        say(
            "\nProvisional: some jobs have not finished, and their scores could change the answer.",
            "bold yellow",
        )
    if summary.work:
        say(f"\n{summary.work}")


def print_explanation(explanation: Explanation) -> None:
    if explanation.alarm:
        say(f"{explanation.alarm}\n", "bold yellow")
    print_table(*qualities(explanation))
    say(f"\n{OF_QUALITIES}")
    for sentence in remedies(explanation):
        say(f"\n{sentence}")
    for sentence in what_changed(explanation):
        say(f"\n{sentence}", "bold")
    if explanation.losses.parts:
        say()
        print_table(*lost_parts(explanation))
        say(f"\n{OF_LOSSES}")
    if caveats := explanation.caveats():
        say("\n" + "\n".join(caveats), "yellow")


def _print_run(selection: Selection, summary: Summary) -> None:
    epochs, voters = selection.table["epoch"], selection.voters()
    run = f"Run {selection.run}, " if selection.run else ""
    say(f"{run}{', '.join(summary.facts)}\n", "bold")
    if len(epochs) <= MAX_ROWS:
        shown = [name for name in selection.columns if name == "loss" or name in voters]
        print_table(*summary.scores(shown + selection.diagnostics() + selection.held_out()))
        say()
    for title, names in summary.roles.items():
        say(f"{title}: {names}")
    _print_caveats(selection, summary.left_out or summary.gaps)
    if selection.model:
        return
    if any(selection.picks.values()) and len(epochs) > 1:
        _print_candidates(selection, summary)
        _print_picks(selection, voters)
    elif any(selection.picks.values()):
        say(f"\nEvery pick is {selection.axis} {epochs[0]}, the only checkpoint.")
    if selection.recommended and len(epochs) > 1:
        say(f"\n{' '.join(selection.notes)}")
        say(f"{summary.advice}: {selection.advice.reason}.")


def _print_caveats(selection: Selection, left_out: list[str]) -> None:
    new = [f"Warning: {w}" for w in selection.warnings if not is_among(w, TerminalReporter.said)]
    if left_out or selection.warnings:
        say()
    for sentence in left_out + new:
        say(sentence, "yellow")


def _print_candidates(selection: Selection, summary: Summary) -> None:
    say("\nThe paper's picks", "bold")
    say(
        f"Each pair of a benchmark and a rank metric nominates the {selection.axis} that is best "
        "on both."
    )
    say("The candidate with the largest sum of scaled benchmark scores wins.\n")
    rows = ((each.pick, each.epoch, each.score, each.nominators) for each in summary.nominations)
    print_table(["pick", "candidate", "sum", "nominated by"], rows)


def _print_picks(selection: Selection, voting: list[str]) -> None:
    picks, axis = list(selection.picks.values()), selection.axis
    rows: list[list[object]] = [[axis, *(pick and pick.epoch for pick in picks)]]
    if any(pick and pick.file for pick in picks):
        rows.append(["file", *(pick and pick.file for pick in picks)])
    rows += [
        [selection.title(column), *(pick and _cell(selection, pick, column) for pick in picks)]
        for column in voting + selection.held_out()
    ]
    if any(sure := [pick and pick.confidence for pick in picks]):
        rows.append(["chosen again", *(c and f"{c.chance:.0%}" for c in sure)])
    if recommended := selection.recommended:
        is_tied = (pick and ("yes" if pick.epoch in recommended.tied else "no") for pick in picks)
        rows.append([f"tied with {axis} {recommended.epoch}", *is_tied])
    say()
    print_table(["", *selection.picks], rows)
    finals = sorted({pick.final_epoch for pick in picks if pick})
    last = "final" if finals == selection.table["epoch"][-1:] else "last scored"
    say(
        f"\nIn brackets: the change from the {last} checkpoint ({axis} "
        f"{truncated_list(finals, 3, ' or ')})."
    )
    if (
        (best := selection.picks["all_round"])
        and best.confidence
        and best.epoch != best.final_epoch
    ):
        intervals = (
            f"{selection.title(column)} {low:+z.3f} to {high:+z.3f}"
            for column, gains in best.confidence.gain.items()
            for low, high in [selection.as_changes(column, gains)]
        )
        say(f"The all_round changes, with 95% confidence: {'; '.join(intervals)}.")
    for name, pick in selection.picks.items():
        if pick is None and name != "all_round" and name not in selection.columns.values():
            say(f"There is no {name} pick, since there is no {name} benchmark.")


def _cell(selection: Selection, pick: Pick, column: str) -> str | None:
    value = number(selection.value(column, pick.epoch))
    is_shown = column in pick.gain or column in selection.held_out()
    change = selection.change(column, pick.epoch, pick.final_epoch) if is_shown else None
    return value if change is None else f"{value} ({change:+z.4f})"
