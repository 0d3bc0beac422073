"""The methods paragraphs of a report, written from the protocols that were used."""

from collections.abc import Iterator, Mapping
from typing import Any

from histopick._utils.text import counted, listed
from histopick.datasets.splits import MANY_GROUPS, MOST_SITE_FOLDS
from histopick.schemas.datasets import Index, Manifest
from histopick.schemas.runs import RunInfo
from histopick.schemas.selections import Recommendation, Selection, Standing
from histopick.schemas.suites import HELD_OUT, Evaluation
from histopick.scores.scorer import RESAMPLES

Data = Mapping[str, tuple[Manifest, Index]]  # the datasets that the reader may see, by name

DUAL_METRIC = (
    "A Dual-Metric Approach for Model Selection in Self-Supervised Learning for Histopathology, "
    "ICLR 2025 submission, OpenReview i4ouG6Kc8M"
)
_ADAM = (
    "trained with Adam (learning rate {learning_rate:g}) for up to {epochs} epochs, with early "
    "stopping and weight decay chosen on the validation part"
)
_POOLED = "gated attention pooling and a linear layer"
# What each method fits or measures, with its settings filled in, and whose work it follows.
HEADS = {
    "linear": (f"a linear layer on standardised features, {_ADAM}", None),
    "attention": (f"{_POOLED} over each image's tiles, {_ADAM}", "Ilse et al., 2018"),
    "slide": (f"{_POOLED} over each slide's tiles, {_ADAM}", "Ilse et al., 2018"),
    "logistic": ("logistic regression, with its L2 penalty chosen on the validation part", None),
    "eva": (
        "a linear layer, trained with AdamW (learning rate {learning_rate:g}) for up to {steps:,} "
        "steps, with early stopping",
        "kaiko.ai's eva, 2024",
    ),
    "few_shot": (
        "the nearest class mean of up to 16 examples, over {draws} draws of those",
        "SimpleShot; Wang et al., 2019",
    ),
    "robustness": (
        "the robustness index of each tile's {k} nearest neighbours, in a sample that is balanced "
        "over classes and sites",
        "PathoROB; Kömen et al., 2025",
    ),
    "regression": (
        "ridge regression on up to {components} principal components",
        "HEST-1k; Jaume et al., 2024",
    ),
    "survival": (
        "a ridge-penalised Cox model on up to {components} principal components of each patient's "
        "mean features",
        "Patho-Bench; Zhang et al., 2025",
    ),
    "semantic": ("a linear layer on the last block's patch tokens", "kaiko.ai's eva, 2024"),
    "nuclei paper": (
        "a U-shaped decoder of width {paper[width]}, trained for {paper[epochs]} epochs",
        "CellViT; Hörst et al., 2024",
    ),
    "nuclei light": (
        "a light convolutional decoder of the patch tokens alone, trained for {light[steps]} steps",
        None,
    ),
}
SCORES = {
    "f1": "weighted F1",
    "auc": "ROC AUC",
    "aji": "aggregated Jaccard index",
    "balanced_accuracy": "balanced accuracy",
    "dice": "mean Dice",
    "pearson": "mean Pearson's r",
    "cindex": "Harrell's C",
    "ri": "that index",
}
RANK_METRICS = {
    "rankme": "RankMe (Garrido et al., 2023)",
    "lidar": "LiDAR (Thilak et al., 2024)",
    "alpha_req": "α-ReQ (Agrawal et al., 2022)",
}


def methods(selection: Selection, run: RunInfo | None, data: Data, version: str) -> list[str]:
    """Return a paragraph on the scores, if they are a run's, one on the rule, and what to cite."""
    paragraphs = [_scoring(selection, run, data, version), _choosing(selection, version)]
    cited = [f"histopick {version}", *[DUAL_METRIC] * any(selection.picks.values())]
    cite = f"Cite {'; '.join(cited)}; any works that are named above; and each dataset's authors."
    return [*filter(None, (" ".join(sentences) for sentences in paragraphs)), cite]


def _scoring(selection: Selection, run: RunInfo | None, data: Data, version: str) -> Iterator[str]:
    if not (run and run.evaluations):
        return
    first, every = run.evaluations[0].protocol, list[Selection | Standing](selection.runs)
    subject = listed(
        (
            own.model or f"{counted(len(own.table['epoch']), 'checkpoint')} of {own.run}"
            for own in every or [selection]
        ),
        20,
    )
    branch = "" if selection.branch in (None, "model", "features") else f" {selection.branch}"
    yield (
        f"We evaluated {subject} with histopick {version} ({selection.profile} profile), with the"
        f"{branch} encoder frozen, in {first.precision}, and with seed {first.seed}."
    )
    if every:
        yield f"The settings below are those of {run.model or run.name}."
    if work := selection.work:
        yield f"The benchmarks were run on {work.measured} of them, chosen as the scores came in."
    for evaluation in run.evaluations:
        if evaluation.scoring.role != "rank" and not evaluation.sample_of:
            yield from _task(evaluation, run, data, selection)
    if ranks := [each for each in run.evaluations if each.scoring.role == "rank"]:
        yield f"Without labels, we computed {listed((_rank(each, data) for each in ranks), 10)}."
    if reported := [
        n
        for n in selection.voters()
        if not any(n in e.metric_names.values() for e in run.evaluations)
    ]:
        yield f"{listed(reported, 10)} came from outside histopick."
    if selection.stderr:
        yield (
            f"Standard errors are from {RESAMPLES} bootstrap resamples of each test set, which "
            "are the same for every checkpoint, and from the spread between repeats."
        )


def _task(each: Evaluation, run: RunInfo, data: Data, selection: Selection) -> Iterator[str]:
    method, settings = each.protocol.method, each.protocol.settings
    name, score = each.name.removeprefix(HELD_OUT), each.scoring.score
    votes = each.votes and selection.columns.get(each.metric_names[score]) != "ignored"
    kind = "held-out task" if each.is_held_out else "benchmark" if votes else "non-voting benchmark"
    if run.suite and (source := run.suite.tasks()[each.name].source):
        yield f"The {kind} {name} tested the heads of {source} on all of another cohort."
        return
    head, work = HEADS.get(f"nuclei {settings['decoder']}" if method == "nuclei" else method) or (
        f"the method {method}, version {each.protocol.version}".replace("{", "{{").replace(
            "}", "}}"
        ),
        None,
    )
    how = f"{head.format_map(settings)}{f' ({work})' if work else ''}"
    yield f"The {kind} {name} used {how}, and was scored by {SCORES.get(score, score)}."
    if each.dataset in data:
        manifest, index = data[each.dataset]
        index = index.first(settings.get("tiles"))
        yield " ".join([f"It had {_items(manifest, index)}.", *_split(method, index, settings)])


def _items(manifest: Manifest, index: Index) -> str:
    noun = {"tiles": "tile", "classes": "tile", "slides": "slide"}.get(manifest.kind, "image")
    classes, groups, sites = (
        len({*(own or ())} - {""}) for own in (index.labels, index.groups, index.sites)
    )
    sources = [f"{groups:,} patients or slides"] * (groups > 1) + [counted(sites, "site")] * bool(
        sites
    )
    text = counted(len(index.paths), noun) + f" of {classes} classes" * (classes > 1)
    text += f", from {' at '.join(sources)}" if sources else ""
    if left_out := sum(index.left_out or ()):
        text += f", of which {left_out:,} were left out since they overlapped another split or task"
    return text


def _split(method: str, index: Index, settings: Mapping[str, Any]) -> Iterator[str]:
    """Follow `repeated_splits`, from the fixed splits down to the drawn ones."""
    repeats, own = settings.get("splits") or settings.get("repeats") or 1, {*(index.splits or ())}
    how = (
        "of the predictions of {} splits together"
        if method == "slide"
        else "the mean of {} repeats"
    )
    is_one_fit = repeats == 1 or (method == "logistic" and own >= {"val", "test"})
    mean = "" if is_one_fit else f", and the score is {how.format(repeats)}"
    if "test_share" not in settings:
        yield from [f"The score is the mean of up to {repeats} draws."] * (repeats > 1)
    elif settings.get("unseen_sites"):
        each = "site" if len({*(index.sites or ())}) <= MOST_SITE_FOLDS else "tenth of the sites"
        yield f"Each {each} was tested in turn, by a head that was trained on the others."
    elif index.folds:
        yield "Each of the dataset's own folds was tested in turn."
    elif own & {"test", "val"}:
        is_val = "val" in own and (method == "eva" or "test" not in own)
        yield f"The dataset's own {'validation' if is_val else 'test'} split was scored{mean}."
    elif index.groups and len({*index.groups}) < MANY_GROUPS:
        yield f"Whole patients or slides were dealt into folds, each repeat tested one fold{mean}."
    else:
        unit = (
            "whole patients or slides" if index.groups else "single images, with no patients known"
        )
        yield f"The test split was a random {settings['test_share']:.0%}, drawn by {unit}{mean}."
    if method == "eva":
        yield "The split that was scored also chose the head."


def _rank(each: Evaluation, data: Data) -> str:
    settings, name = each.protocol.settings, RANK_METRICS.get(each.protocol.method, each.name)
    if each.dataset not in data:
        return name
    views = f"{settings['views']} views of " if "views" in settings else ""
    tiles = data[each.dataset][0].sample_size(settings.get("tiles"))
    return f"{name} on {views}{counted(tiles, 'tile')}"


def _choosing(selection: Selection, version: str) -> Iterator[str]:
    every = list[Recommendation](each for each in selection.runs if not each.model)
    if not selection.runs and selection.recommended and not selection.model:
        every = [selection.recommended]
    if every:
        chosen = (
            f"{each.axis} {each.epoch} of {each.run}"
            if isinstance(each, Standing)
            else selection.at(each.epoch)
            for each in every
        )
        yield (
            f"To choose a checkpoint, histopick {version} fitted a Gaussian process to each "
            f"benchmark's curve ({listed(every[0].trades, 20)}), and averaged the expected "
            "gains over the last checkpoint, with one vote for each dataset. An earlier one was "
            "taken only if its gain exceeded both its standard deviation and a penalty for "
            f"benchmarks that were still improving. That gave {listed(chosen, 20)}."
        )
    if pick := selection.picks["all_round"] if not selection.model else None:
        run = f" of {selection.run}" if selection.runs else ""
        curves = ", on smoothed curves," if selection.smooth else ""
        yield f"The dual-metric rule{curves} gave {selection.at(pick.epoch)}{run}."
    if selection.runs:
        others = listed((standing.label for standing in selection.runs[1:]), 20)
        yield (
            f"{selection.runs[0].label} was compared with {others}, each at its chosen checkpoint, "
            "by the mean of the fitted scores on the benchmarks that they had in common."
        )
