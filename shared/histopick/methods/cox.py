"""Cox's proportional hazards with a ridge penalty, and Efron's correction for tied times."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from histopick._utils.arrays import Array

MOST_STEPS, TOLERANCE = 50, 1e-9


class PartialLikelihood:
    def __init__(self, points: Array, time: Array, event: Array) -> None:
        self._points, self._event = points, event.astype(bool)
        times = np.sort(time[self._event])[:, None]
        first, ties = (
            np.searchsorted(times[:, 0], times),
            (times == times.T).sum(axis=1, keepdims=True),
        )
        gone = (np.arange(len(times))[:, None] - first) / ties
        # (events, patients): how much of each is still at risk. Tied events leave bit by bit.
        self._at_risk = (time >= times) - gone * ((time == times) & self._event)

    def loss(self, weights: Array) -> float:
        """Return the negative log likelihood for each patient."""
        risks = self._points @ weights
        risks -= risks.max()
        totals = (self._at_risk @ np.exp(risks)).clip(min=1e-300)
        return float(np.log(totals).sum() - risks[self._event].sum()) / len(risks)

    def fit(self, strength: float) -> Array:
        """Find the minimum of the loss + strength × |weights|² / 2, by Newton's method."""

        def objective(weights: Array) -> float:
            return self.loss(weights) + strength * float(weights @ weights) / 2

        weights = np.zeros(self._points.shape[1])
        for _ in range(MOST_STEPS):
            slope, curvature = self._derivatives(weights)
            slope += strength * weights
            step = np.linalg.solve(curvature + strength * np.eye(len(weights)), slope)
            if step @ slope < TOLERANCE**2:
                break
            before = objective(weights)
            while objective(weights - step) > before + TOLERANCE:
                step /= 2
            weights = weights - step
        return weights

    def _derivatives(self, weights: Array) -> tuple[Array, Array]:
        points = self._points
        risks = points @ weights
        shares = self._at_risk * np.exp(risks - risks.max())
        shares /= shares.sum(axis=1, keepdims=True).clip(min=1e-300)
        expected, means = shares.sum(axis=0), shares @ points
        curvature = (points.T * expected) @ points - means.T @ means
        return (expected - self._event) @ points / len(points), curvature / len(points)
