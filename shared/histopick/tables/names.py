"""What a column's name says about it."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import get_args

from histopick.schemas.selections import Direction, Role

# Where a benchmark has several scores, the first one here votes.
SCORES: dict[str, tuple[Role, tuple[str, ...]]] = {
    "f1": ("classification", ("f1", "f1score")),
    "accuracy": ("classification", ("accuracy", "acc", "bacc")),
    "acc1": ("classification", ("acc1", "top1")),
    "auc": ("classification", ("auc", "auroc", "rocauc")),
    "aji": ("segmentation", ("aji",)),
    "pq": ("segmentation", ("pq", "bpq", "mpq")),
    "dice": ("segmentation", ("dice",)),
    "pearson": ("other", ("pearson", "pearsonr", "pearsoncorrcoef")),
    "spearman": ("other", ("spearman", "spearmanr", "spearmancorrcoef")),
    "cindex": ("other", ("cindex", "concordance")),
    "kappa": ("other", ("kappa", "cohenkappa", "qwk")),
    "miou": ("other", ("miou", "iou", "meaniou")),
    "ri": ("other", ("ri",)),  # the robustness index
    "error": ("other", ("mse", "rmse", "mae")),
}
_SCORE_WORDS = {word for _, spellings in SCORES.values() for word in spellings}
RANK_METRICS = {"rankme": "rankme", "lidar": "lidar", "alphareq": "alpha_req"}
_LOWER_IS_BETTER = {*SCORES["error"][1], "loss", "error", "err", "nll", "ece", "perplexity"}
# An error of these is the trainer's own objective.
_OBJECTIVES = {
    *("recon", "reconstruction", "pixel", "mask", "masked", "distill", "epoch", "step"),
    *("pretrain", "pretraining", "ssl", "teacher", "student"),
}

_SILENT_PREFIXES = {("train",), ("training",), ("held", "out"), ("heldout",), ("extra",)}
# `dice_loss`, `f1_std` and `acc_top5` mention a score without being it.
_NOT_THE_SCORE = {
    *("loss", "std", "sd", "stdev", "se", "sem", "stderr", "var", "ci", "min", "max", "best"),
    *("train", "error", "time", "seconds", "weight", "threshold", "acc5", "top5", "grad", "pvalue"),
}
# As in `auc_lower`. Earlier in a name they may be the benchmark's, as in `lower_gi_auc`.
_STATISTICS = {"lower", "upper", "delta", "drop", "n", "count", "samples", "steps", "p", "pval"}
_SPLIT = re.compile(r"val|valid|validation|test|eval|(fold|seed|split)\d*")
# `crc_weighted_f1` and `crc_macro_auc` are scores of one benchmark.
_QUALIFIERS = {
    *("weighted", "macro", "micro", "balanced", "mean", "avg", "score"),
    *("roc", "binary", "multiclass"),
}
# These say how a score was made, and not on which data.
_PROBE = re.compile(
    r"linear|lin|lp|logistic|logreg|svm|mlp|(lin)?prob(e|ing)|knn\d*|online|few|(few|simple|\d*)shots?"
    r"|protonet|(ab|trans)?mil|extra|metrics?|downstream"
)
_REMARKS = re.compile(r"(.*?)\s*\[([\w\s,]+)\]", re.S)


@dataclass(frozen=True)
class Meaning:
    role: Role
    measure: str = ""  # a key of SCORES or a value of RANK_METRICS
    benchmark: str = ""


def words(name: str) -> list[str]:
    """Return the words of a name, in any letter case and with any separator."""
    name = unicodedata.normalize("NFKC", name)
    name = re.sub(
        r"(?<=[a-z])(?=Acc|AU|F1|AJI|PQ|Dice|Loss|Rank|Kappa|MSE|MAE)|(?<=[a-z1])(?=Score)",
        " ",
        name,
    )
    name = name.casefold().replace("α", "alpha")
    name = re.sub(r"(?<![a-z])(rank|alpha|top|acc|f)[\W_]+(me|req|1|5)(?![a-z\d])", r"\1\2", name)
    name = re.sub(r"(?<![a-z])c[\W_]+index", "cindex", name)
    name = re.sub(r"mean[\W_]*(?:(a)bsolute|(s)quared)[\W_]*error", r"m\1\2e", name)
    return re.findall(r"[^\W_]+", name)


@lru_cache(maxsize=4096)  # every recorded epoch brings the same names
def key(name: str) -> str:
    """Return one spelling for `Image Name`, `image_name` and `IMAGE-NAME`."""
    return "_".join(words(name))


def noun(name: str) -> str:
    """Return one spelling for `Patient`, `patients` and `PATIENTS`."""
    return re.sub(r"(?<=ss)es$|(?<![sui])s$", "", key(name))


def meaning(name: str) -> Meaning:
    parts = words(name)
    rank = next((RANK_METRICS[word] for word in parts if word in RANK_METRICS), "")
    silent = bool(
        {tuple(parts[:1]), tuple(parts[:2])} & _SILENT_PREFIXES
        or _NOT_THE_SCORE & {*parts}
        or _STATISTICS & {*parts[-1:]}
    )
    if rank:
        return Meaning("ignored" if silent else "rank", rank)
    for measure, (role, spellings) in SCORES.items():
        if any(word in spellings for word in parts):
            benchmark = "_".join(word for word in parts if word not in _SCORE_WORDS | _QUALIFIERS)
            if measure == "error":  # MAE is also a model, as in `mae_lr`
                is_a_tasks = parts[-1] in spellings and dataset_of(name)
                silent = silent or not is_a_tasks or not _OBJECTIVES.isdisjoint(parts)
            return Meaning("ignored" if silent else role, measure, benchmark)
    return Meaning("ignored")


def dataset_of(name: str) -> str:
    """Guess the dataset, which is `crc` for `crc/val/f1`, `crc_f1_fold0` and `crc_f1_tumour`."""
    before = takewhile(lambda word: word not in _SCORE_WORDS, words(name))
    return "_".join(w for w in before if w not in _QUALIFIERS and not _SPLIT.fullmatch(w))


def scored_data_of(name: str) -> str:
    """Give `crc` for `crc_knn_acc` and for `linear_f1_crc`, or nothing if the name says none."""
    own = [
        w
        for w in words(name)
        if not (w in _QUALIFIERS or _PROBE.fullmatch(w) or _SPLIT.fullmatch(w))
    ]
    before = [*takewhile(lambda word: word not in _SCORE_WORDS, own)]
    return "_".join(before or [word for word in own if word not in _SCORE_WORDS])


def is_of_benchmark(name: str, benchmark: str) -> bool:
    """Tell whether it is of a benchmark, as `val/crc/f1` is of `crc`, or `crc_20x_f1` is."""
    wanted = words(benchmark)
    own = [word for word in words(meaning(name).benchmark or name) if not _SPLIT.fullmatch(word)]
    return bool(wanted) and wanted in (own[: len(wanted)], words(name)[: len(wanted)])


def direction(name: str, role: Role) -> Direction:
    parts = words(name)
    if role == "rank":  # a flag can make a bare `alpha` a rank metric
        return "higher" if {"alpha", "alphareq"}.isdisjoint(parts) else "near_one"
    # The last decides, as in `dice_loss` and `mae_crc_f1`. scikit-learn's `neg_` turns an error.
    measures = [word for word in parts if word in _SCORE_WORDS | _LOWER_IS_BETTER]
    is_lower = measures and measures[-1] in _LOWER_IS_BETTER and "neg" not in parts
    return "lower" if is_lower else "higher"


def rivals(roles: Mapping[str, Role]) -> tuple[list[str], list[str]]:
    """Return the columns that vote as accuracy, and those that vote as robustness."""
    accuracy = [name for name, role in roles.items() if role == "classification"]
    return accuracy, [
        n for n, role in roles.items() if role == "other" and meaning(n).measure == "ri"
    ]


def is_a_share(name: str) -> bool:
    """Tell whether its score cannot pass 1, unless it is in percent."""
    return meaning(name).measure in SCORES.keys() - {"error"} and "loss" not in words(name)


def score_of_stderr(name: str) -> str | None:
    """Return the key of the column whose standard error this is."""
    parts = words(name)
    return "_".join(word for word in parts if word != "stderr") if "stderr" in parts else None


def split_remarks(header: str) -> tuple[str, Role | None, Direction | None]:
    """Take apart `my score [other, lower]`, which is how a file states a role or a direction."""
    header = re.sub(r"^'(?='*[=+\-@])", "", header)  # which keeps a spreadsheet from running it
    if match := _REMARKS.fullmatch(header):
        remarks = {remark.strip() for remark in match[2].lower().split(",")}
        roles, directions = (
            [w for w in get_args(kind) if w in remarks] for kind in (Role, Direction)
        )
        if max(len(roles), len(directions)) == 1 and len(roles + directions) == len(remarks):
            return match[1], next(iter(roles), None), next(iter(directions), None)
    return header, None, None
