"""Scores of predictions against the truth."""

from histopick.scores.instances import aji, panoptic_quality
from histopick.scores.neighbours import robustness_index
from histopick.scores.survival import concordance

__all__ = ["aji", "concordance", "panoptic_quality", "robustness_index"]
