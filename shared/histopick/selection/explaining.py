"""Explain a recommendation: how it stands against random weights, and what it rests on."""

import numpy as np

from histopick._utils.text import listed, number
from histopick.schemas.explanations import BenchmarkQuality, Explanation
from histopick.schemas.selections import Recommendation
from histopick.selection import caveats
from histopick.selection.noise import Gaussian
from histopick.selection.posterior import Posterior
from histopick.selection.recommendation import LEVEL
from histopick.selection.run_set import RunCandidate, Score
from histopick.selection.signal import quality_of
from histopick.tables.companions import deviations
from histopick.tables.table import Floor

USUAL_CAUSES = "wrong pixel statistics, the wrong branch, or a collapse"


def explanation_of(posterior: Posterior, recommended: Recommendation) -> Explanation:
    table, candidate = posterior.curves.table, RunCandidate("", posterior, recommended)
    benchmarks, doubtful = dict[str, BenchmarkQuality](), list[Score]()
    for column in table.benchmarks():
        benchmarks[column.name] = quality = quality_of(posterior.curves, column)
        quality.random_weights = column.floor and column.floor.value
        if column.floor and column.known[candidate.row]:
            quality.above_random = _is_above(score := Score(candidate, column), column.floor)
            doubtful += [] if quality.above_random else [score]
    is_general = all(quality.above_random is False for quality in benchmarks.values())
    place = posterior.epochs.tolist().index(recommended.epoch)
    return Explanation(
        axis=table.axis,
        epoch=recommended.epoch,
        final_epoch=recommended.final_epoch,
        benchmarks=benchmarks,
        alarm=_alarm(doubtful, is_general) if doubtful else None,
        collapse=caveats.collapse_since(posterior, place)
        or caveats.of_collapse(table, recommended.epoch),
        decline=_decline(posterior, place),
        diagnoses=[*caveats.diagnoses(posterior, place)],
    )


def _decline(posterior: Posterior, place: int) -> str | None:
    """Name the benchmarks that have surely got worse since that candidate, by the fitted curves."""
    gains = posterior.gains().at(np.s_[:, place])
    fallen = listed(
        f"{posterior.benchmarks[n].name} by {gains.mean[n] * posterior.units[n]:.2g}"
        for n in np.argsort(-gains.mean)
        if gains.at(n).interval(LEVEL)[0] > 0
    )
    return f"These have got worse since {posterior.position(place)}: {fallen}." if fallen else None


def _is_above(score: Score, floor: Floor) -> bool:
    """Compare the two on the same resamples. Each also has the luck of its own heads."""
    apart = score.resampled
    if len(apart) == len(floor.resampled) > 0:
        apart = apart - deviations(floor.resampled[:, None], np.array([floor.value]))[0]
    std = np.sqrt(apart @ apart + 2 * score.variance(smoothed=True))
    lead = Gaussian(np.array(score.column.sign * (score.measured - floor.value)), std)
    return bool(lead.interval(LEVEL)[0] > 0)


def _alarm(doubtful: list[Score], is_general: bool) -> str:
    floors = [(score, score.column.floor.value) for score in doubtful if score.column.floor]
    each = (f"{s.column.name} ({number(s.measured)} against {number(f)})" for s, f in floors)
    leads = any(s.column.sign * (s.measured - floor) > 0 for s, floor in floors)
    candidate = doubtful[0].candidate
    claim = (
        f"{candidate.table.model or candidate.table.at(candidate.recommended.epoch).title()} is "
        f"{'not surely' if leads else 'no'} better than random weights on"
    )
    if is_general:
        return f"{claim} any benchmark: {listed(each, 3)}. The usual causes are {USUAL_CAUSES}."
    return f"{claim} {listed(each, 3)}. If it should be, look for {USUAL_CAUSES}."
