"""The built-in rank metrics and benchmarks. pyproject.toml registers them, as a plug-in's does."""

from histopick._utils.text import truncated_list
from histopick.datasets.groups import known_group
from histopick.datasets.splits import (
    VALIDATION_IS_TESTED,
    Partition,
    repeated_splits,
    slide_splits,
    warnings_of,
)
from histopick.errors import InputError
from histopick.evaluation.methods import Method, embeds_all
from histopick.methods.nuclei import planning
from histopick.schemas.datasets import FOR_MEASUREMENTS, Index, Manifest
from histopick.schemas.settings import (
    AttentionSettings,
    EvaSettings,
    LidarSettings,
    LinearSettings,
    LocalitySettings,
    LogisticSettings,
    NucleiSettings,
    RankSettings,
    SampleSettings,
    SlideSettings,
    StainSettings,
)


def _embeds_views(settings: LidarSettings, manifest: Manifest) -> dict[str, int]:
    return {"views": manifest.sample_size(settings.tiles) * settings.views}


def _embeds_bags(settings: AttentionSettings, manifest: Manifest) -> dict[str, int]:
    counts = [shard.count for shard in manifest.shards_for(settings.tiles)]
    return {"bags": sum(min(count, settings.tiles_per_image or count) for count in counts)}


def _embeds_twice(settings: SampleSettings, manifest: Manifest) -> dict[str, int]:
    again = {type(settings).__name__: manifest.sample_size(settings.tiles)}
    return embeds_all(settings, manifest) | again


def _check_slides(index: Index, settings: SlideSettings, seed: int) -> list[str]:
    if not index.labels:
        columns = truncated_list(index.attributes, 10) or "its columns"
        raise InputError(
            f"it has no label column, among {columns}. Give --column label=NAME. {FOR_MEASUREMENTS}"
        )
    slide_splits(index, settings, seed)
    return (
        []
        if index.groups or known_group(index.paths[0])
        else [
            "it names no patients, so one patient's slides may be in both the training and the "
            "test "
            "split. Add a `patient` column."
        ]
    )


_RANK, _FEW_TILES = "histopick.methods.rank", {"tiles": 2_000}


def _check_eva(index: Index, settings: EvaSettings, seed: int) -> list[str]:
    warnings = warnings_of(repeated_splits(index, settings, seed, validate=False))
    return [warning for warning in warnings if warning != VALIDATION_IS_TESTED]


def _no_other_cohort(index: Index, settings: EvaSettings, seed: int) -> list[Partition]:
    raise InputError("the eva method chooses its head on the split that it scores. Use `linear`.")


rankme = Method(
    "rank", f"{_RANK}:rankme", "rankme", settings=RankSettings, section="rank", quick=_FEW_TILES
)
alpha_req = Method(
    "rank",
    f"{_RANK}:alpha_req",
    "alpha_req",
    direction="near_one",
    settings=RankSettings,
    section="rank",
    quick=_FEW_TILES,
)
lidar = Method(
    "rank",
    f"{_RANK}:lidar",
    "lidar",
    settings=LidarSettings,
    quick={"tiles": 256, "views": 4},
    work=_embeds_views,
)
stain_stability = Method(
    "rank",
    "histopick.methods.rank:stain_stability",
    "stain_stability",
    votes=False,
    settings=StainSettings,
    quick={"tiles": 256},
    work=_embeds_twice,
)
patch_locality = Method(
    "rank",
    "histopick.methods.rank:patch_locality",
    "patch_locality",
    direction="lower",
    votes=False,
    settings=LocalitySettings,
    quick={"tiles": 128},
    work=_embeds_twice,
)
linear = Method(
    "classification",
    "histopick.methods.linear:evaluate",
    "f1",
    extras=("balanced_accuracy", "auc", "knn_accuracy", "ece"),
    settings=LinearSettings,
    by_site=True,
    quick={"tiles": 5_000},
)
eva = Method(
    "classification",
    "histopick.methods.eva:evaluate",
    "balanced_accuracy",
    extras=("test_balanced_accuracy",),
    settings=EvaSettings,
    quick={"tiles": 5_000},
    check=_check_eva,
    splits=_no_other_cohort,
)
attention = Method(
    "classification",
    "histopick.methods.attention:evaluate",
    "f1",
    extras=("balanced_accuracy", "auc", "ece"),
    settings=AttentionSettings,
    by_site=True,
    quick={"tiles_per_image": 12},
    kinds=("bags",),
    work=_embeds_bags,
)
logistic = Method(
    "classification",
    "histopick.methods.logistic:evaluate",
    "auc",
    extras=("f1", "balanced_accuracy", "ece"),
    settings=LogisticSettings,
    by_site=True,
    quick={"tiles": 5_000},
)
slide = Method(
    "classification",
    "histopick.methods.slide:evaluate",
    "auc",
    settings=SlideSettings,
    quick={"weight_decays": [1e-3]},
    is_cheap=False,
    kinds=("slides",),
    by_site=True,
    check=_check_slides,
    splits=slide_splits,
)
nuclei = Method(
    "segmentation",
    "histopick.methods.nuclei.benchmark:evaluate",
    "aji",
    extras=("pq", "dice"),
    settings=NucleiSettings,
    quick={"tiles": 500, "decoder": "light"},
    is_cheap=False,
    kinds=("nuclei",),
    work=planning.work,
    check=planning.check,
    variants=planning.variants,
)
