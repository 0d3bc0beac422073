"""A selection for a person to read: the paper's picks, caveats, and last the recommendation."""

import shlex
from collections import defaultdict

from histopick._utils.reporting import is_among
from histopick._utils.text import counted, truncated_list
from histopick.schemas.selections import Pick, PickName, Recommendation, Selection
from histopick.schemas.suites import HELD_OUT
from histopick.selection.wording import (
    grounds,
    headline,
    number,
    on_averages,
    on_stopped,
    signed,
    standings,
)
from histopick_cli.terminal import TerminalReporter, print_table, say

MAX_ROWS = 60
ACROSS_RUNS = (
    "Each row is a run's recommended checkpoint, with its measured scores. The differences are "
    "in the mean of the smoothed scores, with paired intervals of 90% or more."
)


def print_selection(selection: Selection) -> None:
    if selection.runs and (best := selection.recommended):
        print_table(*standings(selection))
        say(f"\n{ACROSS_RUNS}")
        _print_caveats(selection.model_copy(update={"excluded": []}))  # from the paper's picks
        _print_use(selection, best)
    else:
        _print_run(selection)
    if selection.stopped and not (selection.problems or selection.runs):
        stopped = on_stopped(selection.stopped, selection.axis)
        say(f"\nUnfinished: {stopped} See `histopick job list`, or evaluate again.", "bold yellow")
    if selection.provisional:
        say(
            "\nProvisional: some jobs have not finished, and their scores could change the answer.",
            "bold yellow",
        )


def _print_run(selection: Selection) -> None:
    voting = [name for name, role in selection.columns.items() if role != "ignored"]
    _print_scores(selection, voting)
    _print_columns(selection)
    _print_caveats(selection)
    picks = {name: pick for name, pick in selection.picks.items() if pick}
    if picks and len(selection.table["epoch"]) > 1:
        _print_candidates(selection, picks)
        _print_picks(selection, voting)
    elif picks:
        say(f"\nEvery pick is {selection.axis} {selection.table['epoch'][0]}, the only checkpoint.")
    if selection.recommended:
        if len(selection.table["epoch"]) > 1:
            say(f"\n{' '.join(selection.notes)}")
            verdict = "Stop training" if selection.advice.stop else "No advice to stop training"
            say(f"{verdict}: {selection.advice.reason}.")
        _print_use(selection, selection.recommended)


def _print_scores(selection: Selection, voting: list[str]) -> None:
    epochs = selection.table["epoch"]
    facts = [
        selection.run and f"Run {selection.run}",
        counted(len(epochs), "checkpoint"),
        selection.profile and f"{selection.profile} profile",
        selection.branch and f"scores of the {selection.branch}",
        "picked from smoothed curves" if selection.smooth else None,
    ]
    say(", ".join(filter(None, facts)) + "\n", "bold")
    if len(epochs) <= MAX_ROWS:
        shown = [name for name in selection.columns if name == "loss" or name in voting]
        shown += selection.diagnostics() + selection.held_out()
        columns = [map(number, selection.table[name]) for name in shown]
        print_table([selection.axis, *shown], zip(epochs, *columns, strict=True))
        say()


def _print_columns(selection: Selection) -> None:
    for role in ("rank", "classification", "segmentation", "other", "ignored"):
        if names := [name for name, own in selection.metrics().items() if own == role]:
            say(f"{'No vote' if role == 'ignored' else role.capitalize()}: {', '.join(names)}")
    if lower := [name for name, better in selection.directions.items() if better == "lower"]:
        say(f"Lower is better: {', '.join(lower)}")


def _print_caveats(selection: Selection) -> None:
    epochs_by_cause = defaultdict(list)
    for exclusion in selection.excluded:
        epochs_by_cause[", ".join(exclusion.picks), exclusion.reason].append(exclusion.epoch)
    if epochs_by_cause or selection.warnings:
        say()
    for (picks, reason), epochs in epochs_by_cause.items():
        say(
            f"Left out of {picks}: {selection.axis} {truncated_list(epochs, 10)}: {reason}.",
            "yellow",
        )
    for warning in selection.warnings:
        if not is_among(warning, TerminalReporter.said):
            say(f"Warning: {warning}", "yellow")


def _print_candidates(selection: Selection, picks: dict[PickName, Pick]) -> None:
    say("\nThe paper's picks", "bold")
    say(
        f"Each pair of a benchmark and a rank metric nominates the {selection.axis} that is best "
        "on both."
    )
    say("The candidate with the largest sum of scaled benchmark scores wins.\n")
    rows = []
    for name, pick in picks.items():
        for candidate in pick.candidates:
            ranks_by_benchmark = defaultdict(list)
            for benchmark, rank in candidate.pairs:
                ranks_by_benchmark[benchmark].append(rank)
            by = "; ".join(
                f"{b} with {', '.join(ranks)}" for b, ranks in ranks_by_benchmark.items()
            )
            first = candidate is pick.candidates[0]
            rows.append((name if first else "", candidate.epoch, f"{candidate.score:.3f}", by))
    print_table(["pick", "candidate", "sum", "nominated by"], rows)


def _print_picks(selection: Selection, voting: list[str]) -> None:
    picks, axis = list(selection.picks.values()), selection.axis
    rows: list[list[object]] = [[axis, *(pick and pick.epoch for pick in picks)]]
    if any(pick and pick.file for pick in picks):
        rows.append(["file", *(pick and pick.file for pick in picks)])
    rows += [
        [column, *(pick and _cell(selection, pick, column) for pick in picks)]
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
        f"\nIn brackets: the gain over the {last} checkpoint ({axis} "
        f"{truncated_list(finals, 3, ' or ')})."
    )
    if (
        (best := selection.picks["all_round"])
        and best.confidence
        and best.epoch != best.final_epoch
    ):
        intervals = (
            f"{c} {low:+.3f} to {high:+.3f}" for c, (low, high) in best.confidence.gain.items()
        )
        say(f"The all_round gains, with 95% confidence: {'; '.join(intervals)}.")
    for name, pick in selection.picks.items():
        if pick is None and name != "all_round" and name not in selection.columns.values():
            say(f"There is no {name} pick, since there is no {name} benchmark.")


def _print_use(selection: Selection, recommended: Recommendation) -> None:
    say(f"\n{headline(selection, recommended)}.", "bold green")
    for sentence in grounds(selection, recommended):
        say(sentence)
    if recommended.verdict != "keep_final" and not selection.runs:
        trades = (f"{name} {signed(gain)}" for name, gain in recommended.trades.items())
        say(f"Expected gains: {', '.join(trades)}.")
        epochs = selection.table["epoch"]
        held_out = [
            f"{name} {signed(own - final)}"
            for name in selection.held_out()
            if (own := selection.table[name][epochs.index(recommended.epoch)]) is not None
            and (final := selection.table[name][epochs.index(recommended.final_epoch)]) is not None
        ]
        if held_out:
            say(f"Measured change on tasks that had no vote: {', '.join(held_out)}.")
    for sentence in on_averages(selection):
        say(sentence)
    if recommended.weights and not (recommended.file or recommended.is_lost):
        words = ["histopick", "export", str(selection.run), "-o", "DIR"]
        say(f"To get its weights: {shlex.join(words)}")


def _cell(selection: Selection, pick: Pick, column: str) -> str | None:
    epochs, values = selection.table["epoch"], selection.table[column]
    value, final = (values[epochs.index(epoch)] for epoch in (pick.epoch, pick.final_epoch))
    gain = pick.gain.get(column)
    if column.startswith(HELD_OUT) and value is not None and final is not None:
        gain = value - final
    return number(value) if gain is None else f"{number(value)} ({gain:+.4f})"
