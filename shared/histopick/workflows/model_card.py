"""What an exported encoder's card says of how it was chosen."""

from histopick._utils.text import counted
from histopick.schemas.runs import RunInfo
from histopick.schemas.selections import AliasName, Pick, Recommendation, Selection
from histopick.selection.wording import grounds, markdown, markdown_table, number, signed


def provenance(run: RunInfo, selection: Selection, name: AliasName, epoch: int, branch: str) -> str:
    axis, choice, recommended = selection.axis, selection.choices().get(name), selection.recommended
    if choice and choice.epoch == epoch:
        facts = _reasons(selection, name, choice, branch)
        scores = _gains(selection, choice)
    else:
        facts = [f"This is the {branch} of a checkpoint that was asked for by number."]
        facts += [f"The {name} pick is {axis} {choice.epoch}."] if choice else []
        row, table = selection.table["epoch"].index(epoch), selection.table
        rows = (
            (c, number(table[c][row])) for c in selection.metrics() if table[c][row] is not None
        )
        scores = markdown_table(["Metric", f"This {axis}"], rows)
    headline = ""
    if recommended:
        which = (
            "this checkpoint"
            if recommended.epoch == epoch
            else f"{axis} {recommended.epoch} instead"
        )
        headline = f"**histopick recommends {which}.** "
        headline += markdown(" ".join(grounds(selection, recommended))) + "\n"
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
    axis, epochs = selection.axis, selection.table["epoch"]
    shown = [name for name, role in selection.columns.items() if role != "ignored"]
    rows = [
        (
            name,
            *(
                number(selection.table[name][epochs.index(e)])
                for e in (choice.epoch, choice.final_epoch)
            ),
            gains.get(name, "-"),
        )
        for name in shown + selection.held_out()
    ]
    header = ["Metric", f"This {axis}", f"{axis.capitalize()} {choice.final_epoch}", title]
    width = 2 if choice.epoch == choice.final_epoch else 4
    return markdown_table(header[:width], (row[:width] for row in rows))
