"""Warnings of a benchmark with too little data to tell checkpoints apart, and how much it needs."""

from collections import defaultdict
from collections.abc import Iterator

from histopick._utils.text import counted, truncated_list
from histopick.evaluation.methods import Method
from histopick.schemas.datasets import DatasetKind, Index
from histopick.scores.bootstrap import FEW_GROUPS

# With 20 on each side, an AUC of 0.8 still has a 95% interval of about ±0.14 (Hanley and McNeil).
PATIENTS_OF_A_CLASS = 20


def of_sites(index: Index) -> Iterator[str]:
    members = _members(index.sites or [], (index.groups or index.paths) if index.sites else [])
    if few := [f"{len(own)} at {site}" for site, own in members if site and len(own) < FEW_GROUPS]:
        unit = "patients or slides" if index.groups else "items"
        yield (
            f"some sites have few {unit} ({truncated_list(few)}), so their own scores are rough. "
            f"Each needs {FEW_GROUPS}."
        )


def shortages(method: Method, kind: DatasetKind, index: Index) -> Iterator[str]:
    patients = index.groups or index.paths
    unit = "patient" if index.groups else "slide"
    if kind == "slides" and index.labels and method.role == "classification":
        members = _members(index.labels, patients)
        if few := [
            f"{len(own)} of {label}" for label, own in members if len(own) < PATIENTS_OF_A_CLASS
        ]:
            yield (
                f"it has too few {unit}s ({truncated_list(few)}), so even a perfect score may be "
                f"luck. It needs {PATIENTS_OF_A_CLASS} of each class."
            )
    elif kind == "slides" and (count := len({*patients})) < 2 * PATIENTS_OF_A_CLASS:
        yield (
            f"it has only {counted(count, unit)}, so even a high score may be luck. "
            f"It needs {2 * PATIENTS_OF_A_CLASS}."
        )
    elif index.groups and (count := len({*patients})) < FEW_GROUPS:
        yield (
            f"its tiles are from only {count} patients or slides, so its scores say little about "
            f"others. It needs {FEW_GROUPS}."
        )
    if method.by_site and method.role == "classification" and index.sites and index.labels:
        if plain := [
            site for site, own in _members(index.sites, index.labels) if site and len(own) < 2
        ]:
            yield (
                f"there is only one class at {truncated_list(plain)}, so a classifier can score "
                "by recognising the site. Each site needs 2 classes."
            )
        if index.sites.count(""):
            yield (
                f"{counted(index.sites.count(''), 'item')} with no site are left out of the "
                "scores by site."
            )


def _members(keys: list[str], values: list[str]) -> list[tuple[str, set[str]]]:
    members = defaultdict(set)
    for key, value in zip(keys, values, strict=True):
        members[key].add(value)
    return sorted(members.items())
