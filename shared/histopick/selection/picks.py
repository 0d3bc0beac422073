"""The paper's three picks of a metric table, and the checkpoints that they leave out."""

from collections.abc import Iterator, Mapping

import numpy as np

from histopick._utils.text import truncated_list
from histopick.schemas.selections import Candidate, Exclusion, Pick, PickName
from histopick.selection.curves import LEAST_POINTS
from histopick.selection.pick_inputs import PickInputs
from histopick.tables.table import MetricTable


def pick_of(inputs: PickInputs, *, smooth: bool) -> Pick:
    """Make a pick. Its scores and gains are the measured ones, even if smoothed ones chose it."""
    table, benchmarks, ranks = inputs.curves.table, inputs.benchmarks, inputs.ranks
    vote = inputs.vote(inputs.values(smooth=smooth))
    ranking = vote.ranking()
    candidates = [
        Candidate(
            epoch=table.epochs[inputs.rows[place]],
            score=vote.merit[place],
            pairs=[
                (benchmarks[b].name, ranks[r].name) for b, r in np.argwhere(vote.nominees == place)
            ],
        )
        for place in ranking
    ]
    winner, final, epoch = inputs.rows[ranking[0]], inputs.final, candidates[0].epoch
    return Pick(
        epoch=epoch,
        file=table.files.get(epoch),
        weights=table.weights.get(epoch),
        scores={column.name: column.values[winner] for column in inputs.columns},
        final_epoch=table.epochs[final],
        gain={c.name: c.sign * c.values[winner] - c.sign * c.values[final] for c in benchmarks},
        candidates=candidates,
    )


def shortcomings(table: MetricTable, every: list[PickInputs], *, smooth: bool) -> Iterator[str]:
    """Say why a pick is lacking, or less than was asked for."""
    if table.benchmarks() and not every:
        need = (
            "a classification or segmentation benchmark"
            if table.voting("rank")
            else "a rank metric (RankMe, LiDAR or α-ReQ), and there is no rank metric here"
        )
        yield f"The paper's picks are not made: they need {need}."
    for inputs in every:
        name, count = inputs.name, len(inputs.rows)
        if not count:
            columns = truncated_list((column.name for column in inputs.columns), 10)
            yield f"No {name} pick: no checkpoint has all of {columns}."
        if count == 1 < len(table.epochs):
            yield f"The {name} pick had no rival: every other checkpoint was left out."
        if count and smooth and not inputs.has_curves:
            yield (
                f"The {name} pick is plain, and not smoothed: smoothing takes {LEAST_POINTS} "
                "checkpoints."
            )


def exclusions(table: MetricTable, every: list[PickInputs]) -> list[Exclusion]:
    lacking: dict[int, dict[PickName, list[str]]] = {}
    for inputs in every:
        for row in np.setdiff1d(np.arange(len(table.epochs)), inputs.rows):
            gaps = [c.name for c in inputs.columns if not np.isfinite(c.values[row])]
            lacking.setdefault(table.epochs[row], {})[inputs.name] = gaps
    return [_exclusion(table, epoch, lacking[epoch]) for epoch in sorted(lacking)]


def _exclusion(table: MetricTable, epoch: int, lacking: Mapping[PickName, list[str]]) -> Exclusion:
    columns_by_cause: dict[str, list[str]] = {}
    for column in lacking["all_round"]:  # which needs every column that the others do
        columns_by_cause.setdefault(table.gaps.get((epoch, column), ""), []).append(column)
    reason = "; ".join(
        f"no {', '.join(columns)} {cause}".rstrip() for cause, columns in columns_by_cause.items()
    )
    return Exclusion(epoch=epoch, reason=reason, picks=list(lacking))
