"""Set a user's checkpoints among the models of eva's leaderboard."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from statistics import fmean

from histopick._utils.text import counted, listed
from histopick.client.api import Api
from histopick.errors import InputError
from histopick.evaluation.methods import resolve, section_of
from histopick.schemas.common import Notice, Position
from histopick.schemas.comparisons import Leaderboard, Placed
from histopick.schemas.runs import RunInfo
from histopick.schemas.selections import Selection
from histopick.schemas.settings import EvaSettings
from histopick.schemas.suites import Evaluation

SOURCE = (
    "eva's pathology leaderboard, by kaiko.ai (github.com/kaiko-ai/eva at 73b61a79), copied on "
    "2027-01-01"
)
OPTIMISM = (
    "These validation scores also chose the recommended checkpoint, which favours it. The final "
    "checkpoint and a test split have no such advantage."
)
TEST = "/test"  # any other column is of the validation split
COLUMNS = (
    "bach",
    "breakhis",
    "crc",
    "gleason_arvaniti",
    "mhist",
    "patch_camelyon",
    f"patch_camelyon{TEST}",
)
# Balanced accuracies, each the mean of five seeds.
SCORES = {
    "Virchow2": (0.883, 0.821, 0.967, 0.783, 0.861, 0.933, 0.938),
    "UNI2-h": (0.915, 0.859, 0.965, 0.775, 0.824, 0.944, 0.95),
    "Midnight-12k": (0.904, 0.819, 0.966, 0.8, 0.804, 0.929, 0.929),
    "H-optimus-0": (0.759, 0.801, 0.955, 0.77, 0.843, 0.932, 0.943),
    "Kaiko ViT-B/8": (0.866, 0.832, 0.959, 0.744, 0.829, 0.912, 0.915),
    "Prov-GigaPath": (0.759, 0.827, 0.951, 0.724, 0.829, 0.935, 0.945),
    "UNI": (0.785, 0.785, 0.944, 0.75, 0.843, 0.936, 0.937),
    "Hibou-L": (0.81, 0.735, 0.932, 0.764, 0.839, 0.939, 0.955),
    "Kaiko ViT-L/14": (0.864, 0.837, 0.938, 0.749, 0.83, 0.914, 0.911),
    "Kaiko ViT-B/16": (0.835, 0.811, 0.957, 0.73, 0.837, 0.905, 0.906),
    "Phikon": (0.729, 0.717, 0.94, 0.729, 0.803, 0.916, 0.92),
    "Kaiko ViT-S/8": (0.802, 0.708, 0.952, 0.718, 0.823, 0.894, 0.886),
    "Phikon-v2": (0.732, 0.713, 0.939, 0.757, 0.777, 0.918, 0.894),
    "Kaiko ViT-S/16": (0.812, 0.734, 0.94, 0.698, 0.831, 0.905, 0.902),
    "Lunit ViT-S/16": (0.783, 0.742, 0.94, 0.75, 0.781, 0.894, 0.897),
}


def among_the_published(api: Api, picks: Iterable[tuple[str, str, str, int]]) -> Leaderboard:
    """Place each (run, name, pick, epoch), on the datasets that all have as eva scores them."""
    own, warnings = [], list[str]()
    for source, name, pick, epoch in picks:
        run = api.run_info(api.run(source).id)
        results, scores = api.checkpoint(run.id, epoch).results, {}
        for dataset, evaluation in _comparable(api, run, warnings):
            found = results[evaluation.name].scores if evaluation.name in results else {}
            scores[dataset] = found.get("balanced_accuracy")
            scores[dataset + TEST] = found.get("test_balanced_accuracy")
        title = name if pick == "reference" else f"{name}, {Position(run.axis, epoch)} ({pick})"
        own.append((title, scores))
        warnings += [OPTIMISM] if pick == "recommended" else []
    columns = [c for c in COLUMNS if own and all(each.get(c) is not None for _, each in own)]
    if not columns:
        reasons = [each for each in dict.fromkeys(warnings) if each != OPTIMISM]
        remedy = "No score compares with eva's. Evaluate whole datasets with --suite eva."
        raise InputError(" ".join([remedy, *reasons]))
    theirs = [(model, dict(zip(COLUMNS, scores, strict=True))) for model, scores in SCORES.items()]
    rows = [
        Placed(
            model=title,
            is_published=each is theirs,
            scores={column: scores[column] or 0 for column in columns},
            mean=fmean(scores[column] or 0 for column in columns if not column.endswith(TEST)),
        )
        for each in (theirs, own)
        for title, scores in each
    ]
    rows.sort(key=lambda row: -row.mean)
    return Leaderboard(source=SOURCE, rows=rows, warnings=[*dict.fromkeys(warnings)])


def standing(api: Api, selection: Selection) -> Iterator[Notice]:
    """Say where the recommended checkpoint stands, if any of its scores compare with eva's."""
    if not (selection.run and (best := selection.recommended)):
        return
    with suppress(InputError):
        rows = among_the_published(
            api, [(selection.run, selection.run, "recommended", best.epoch)]
        ).rows
        place = next(number for number, row in enumerate(rows) if not row.is_published)
        near = (
            f"{row.model} has {row.mean:.3f}"
            for row in rows[max(0, place - 1) : place + 2]
            if row.is_published
        )
        datasets = counted(sum(not column.endswith(TEST) for column in rows[0].scores), "dataset")
        text = (
            f"On {datasets} of eva's leaderboard, its mean of {rows[place].mean:.3f} takes place "
            f"{place + 1} of {len(rows)}; {listed(near)}. `compare --published eva` shows them all."
        )
        yield Notice("leaderboard", text, "note")


def _comparable(api: Api, run: RunInfo, warnings: list[str]) -> Iterator[tuple[str, Evaluation]]:
    """Yield the run's evaluations that follow eva on a whole dataset of its, by that one's name."""
    published = section_of(resolve("paper", {"repeats": 5}), "eva")
    for each in run.evaluations:
        if each.protocol.method == "eva" and not each.sample_of:
            dataset = each.dataset if "/" in each.dataset else f"{run.team}/{each.dataset}"
            manifest = api.dataset(dataset).manifest
            if EvaSettings.checked(each.protocol.settings) != published:
                warnings.append(
                    f"{each.name} is left out: its settings or its sample are not eva's."
                )
            elif manifest.public not in COLUMNS:
                warnings.append(f"{each.name} is left out: it is not one of eva's whole datasets.")
            else:
                yield str(manifest.public), each
