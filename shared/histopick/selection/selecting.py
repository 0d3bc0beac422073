"""A whole selection: the recommendation, the paper's picks, and what to know about them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from histopick._utils.text import listed, truncated_list
from histopick.errors import InputError
from histopick.schemas.common import Notice
from histopick.schemas.selections import Columns, Selection
from histopick.selection import caveats, picks
from histopick.selection.advice import advise
from histopick.selection.curves import LEAST_POINTS, Curves
from histopick.selection.explaining import explanation_of
from histopick.selection.noise import KnownNoise
from histopick.selection.picks import ROLES_BY_PICK, PickInputs, inputs_of_picks
from histopick.selection.posterior import Posterior, posterior_of
from histopick.selection.recommendation import recommend
from histopick.tables.companions import stderr_of_mean
from histopick.tables.table import ScoreTable


def make_selection(table: ScoreTable, *, smooth: bool = False, assess: bool = True) -> Selection:
    """Select all that the table allows, which may be nothing.

    `assess` adds the picks' confidence, and the explanation.
    """
    curves = Curves(table)
    every, posterior = list(inputs_of_picks(curves)), posterior_of(curves)
    nonempty = [inputs for inputs in every if len(inputs.rows)]
    scores = (c for c in table.columns.values() if c.kind not in ("loss", "noise"))
    selection = Selection(
        model=table.model,
        axis=table.axis,
        recommended=posterior and recommend(posterior),
        picks=dict.fromkeys(ROLES_BY_PICK)
        | {inputs.name: picks.pick_of(inputs, smooth=smooth) for inputs in nonempty},
        columns=table.roles(),
        kinds={name: c.kind for name, c in table.columns.items() if c.kind != "metric"},
        directions=table.directions()
        | {c.name: c.direction for c in scores if c.direction != "higher"},
        excluded=picks.exclusions(table, every),
        gaps=table.causes_of_gaps(),
        smooth=smooth,
        advice=advise(posterior),
        notices=[
            *table.notices,
            *caveats.of_columns(table),
            *(() if table.model else picks.shortcomings(table, every, smooth=smooth)),
        ],
        table=table.to_columns(),
        stderr=standard_errors(curves) if assess else {},
    )
    if posterior and (recommended := selection.recommended):
        selection.explanation = explanation_of(posterior, recommended) if assess else None
        selection.notices += posterior.assumptions()
        recommended.collapse = caveats.of_collapse(table, recommended.epoch)
        if recommended.collapse:
            selection.notices.append(Notice("collapse", recommended.collapse))
        selection.notices += _as_notes(*_noise_notes(posterior), *posterior.shared_votes())
        if (paper := selection.picks["all_round"]) and paper.epoch != recommended.epoch:
            why = caveats.why_the_paper_differs(posterior, paper, recommended.epoch)
            recommended.versus_paper = why
    if assess and nonempty and len(table.epochs) > 1:
        _assess(selection, nonempty)
    return selection


def standard_errors(curves: Curves) -> Columns:
    """Return the errors of each benchmark, and of any other score whose noise is known."""
    errors: Columns = {}
    for name, column in curves.table.columns.items():
        votes = column.votes and column.role != "rank"
        if votes or (column.has_known_noise and column.role != "rank" and column.known.any()):
            variances = KnownNoise.of(column).total
            if column.replicates and column.stderr is None:
                variances = stderr_of_mean(column.replicates)[column.known] ** 2
            if not variances.any() and column.known.sum() < LEAST_POINTS:
                continue  # its scatter is only assumed
            if votes and not variances.any():
                variances += curves[column].scatter ** 2
            values = iter(np.sqrt(variances).tolist())
            errors[name] = [next(values) if is_known else None for is_known in column.known]
    return errors


def required(selection: Selection) -> Selection:
    """Return the selection if it recommends a checkpoint, or raise with what is lacking."""
    if selection.recommended:
        return selection
    if not selection.table["epoch"]:
        raise InputError("Cannot select: there is no checkpoint yet.")
    mapping = truncated_list(
        (f"{column} ({role})" for column, role in selection.columns.items()), 30
    )
    lines = [
        "Cannot select: there is no benchmark score (such as F1, accuracy, AUC, AJI, Dice or a "
        "C-index; or name a column with --classification, --segmentation or --other).",
        f"Columns: {mapping or 'none'}.",
    ]
    raise InputError("\n".join(lines + selection.warnings))


def _assess(selection: Selection, nonempty: list[PickInputs]) -> None:
    first, smooth = nonempty[0], selection.smooth
    made = {inputs: pick for inputs in nonempty if (pick := selection.picks[inputs.name])}
    places = {inputs: inputs.epochs.tolist().index(pick.epoch) for inputs, pick in made.items()}
    judged = {inputs: place for inputs, place in places.items() if picks.can_judge(inputs)}
    tied = selection.recommended.tied if selection.recommended else []
    for inputs, sure in zip(judged, picks.confidence_in(judged, tied, smooth=smooth), strict=True):
        made[inputs].confidence = sure
    for inputs, place in places.items():
        if inputs is first or inputs.benchmarks != first.benchmarks:
            selection.notices += picks.fragility(inputs, place, smooth=smooth)
    selection.notices += _as_notes(*picks.limits_of(first), picks.OPTIMISM)


def _as_notes(*notices: Notice) -> list[Notice]:
    return [replace(notice, level="note") for notice in notices]


def _noise_notes(posterior: Posterior) -> Iterator[Notice]:
    columns = posterior.benchmarks
    sources = {
        "a paired bootstrap of the test sets": any(c.paired is not None for c in columns),
        "the spread between seeds": any(c.replicates or c.repeated is not None for c in columns),
        "the stated standard errors": any(
            c.stderr is not None and c.paired is None for c in columns
        ),
        "the scatter between checkpoints": True,
    }
    if len(posterior.rows) > 1:
        yield Notice(
            "noise_sources",
            f"Uncertainty is from {listed(name for name, is_used in sources.items() if is_used)}.",
        )
    bare = [c.name for c in columns if not c.has_known_noise]
    if bare and 1 < len(posterior.rows) < LEAST_POINTS:
        yield (
            Notice(
                "assumed_noise",
                f"So few checkpoints say little about the noise of {listed(bare)}, so it is partly "
                "assumed. If you know its standard error, add a column NAME_stderr.",
            )
        )
