"""A packed dataset: its shards, what is known of each tile, and the slides that it was cut from."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from histopick._utils.text import counted, printable
from histopick.schemas.common import Digest, FileName, Id, Label, Named, Request
from histopick.schemas.settings import Count, Mpp, Seed, TilingSettings
from histopick.schemas.teams import Owned

TILE_SIZE = 224

# Unlabelled tiles; a class per tile; a class per large image, whose tiles are one shard; images of
# any size with a map of nuclei, or of classes, each; or slides, whose tiles are consecutive shards.
DatasetKind = Literal["tiles", "classes", "bags", "nuclei", "masks", "slides"]
Split = Literal["train", "val", "test"]
# uint8 of shape (count, height, width, 3); or as `histopick.datasets.packed` describes.
Codec = Literal["npy", "jpeg"]
ColumnRole = Literal[
    "image", "label", "split", "group", "site", "fold", "time", "event", "target", "unused"
]
# As `--column ROLE=NAME` gives them. Each table takes those of the names that it has.
StatedRole = Literal[
    "path", "label", "patient", "slide", "site", "split", "fold", "time", "event", "target"
]
StatedColumns = dict[StatedRole, list[str]]
# An item's part in one fold of `Index.folds`.
FOLD_LETTERS: dict[str, str] = {"train": "t", "val": "v", "test": "T", "unused": "-"}
MAX_REMARKS = 100
EXAMPLE = " For example, "  # what follows it in a warning names patients or files
# Ends the warnings that are beside the point for a method that needs no classes.
FOR_MEASUREMENTS = "Measurements need the `regression` method, and outcomes `survival`."
Remark = Annotated[str, BeforeValidator(lambda text: printable(str(text))[:5000])]
THUMBNAIL, COORDINATES = "thumbnail.jpg", "tiles.csv"
TILING_VERSION = 2  # raise it when the same slide and settings would give other tiles


class Shard(Request):
    digest: Digest
    count: Count
    codec: Codec = "npy"
    size: tuple[Count, Count] = (TILE_SIZE, TILE_SIZE)
    masks: Digest | None = None  # integers of shape (count, height, width)

    def blobs(self) -> list[str]:
        return [self.digest, *filter(None, [self.masks])]


class Details(Request):
    """What else is known of each item. It is stored apart, so that it changes no protocol."""

    sites: list[str] | None = None  # empty where an item has none
    attributes: dict[str, list[str]] = {}  # the other columns of its table
    roles: dict[str, ColumnRole] = {}  # of those among them that the user has named


class Index(Details):
    """A value for each packed item, in order. Stored as a blob, since it grows with the data."""

    paths: list[str]
    labels: list[str] | None = None
    splits: list[Split] | None = None
    groups: list[str] | None = None
    folds: list[Annotated[str, Field(pattern="^[tvT-]{1,100}$")]] | None = None  # a letter a fold
    copies: list[NonNegativeInt] | None = None  # the first item with its pixels, if any repeats
    left_out: list[bool] | None = None  # such items would leak, and are in no split

    @model_validator(mode="after")
    def _one_value_each(self) -> Self:
        lists = [*(v for _, v in self if not isinstance(v, dict)), *self.attributes.values()]
        if len({*map(len, self.folds or ())}) > 1:
            raise ValueError("the index's items differ in their number of folds")
        if any(values is not None and len(values) != len(self.paths) for values in lists):
            raise ValueError("the index's lists differ in length")
        return self

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude={*Details.model_fields}, exclude_none=True).encode()

    def details(self) -> bytes | None:
        has_any = self.sites or self.attributes
        fields = {
            "sites",
            "attributes",
            *(["roles"] if self.roles else []),
        }  # as older digests have
        return self.model_dump_json(include=fields).encode() if has_any else None

    @classmethod
    def of(cls, manifest: "Manifest", read: Callable[[str], bytes]) -> "Index":
        """Load a dataset's index. `read` gives a blob by its digest."""
        index = cls.checked(read(manifest.index), "The dataset's index")
        if not manifest.about.details:
            return index
        details = Details.checked(read(manifest.about.details), "The dataset's details")
        return cls.checked(dict(index) | dict(details), "The dataset's details")

    def columns_named(self, role: ColumnRole) -> list[str]:
        """List the `attributes` that the user has given a role with `--column`."""
        return [column for column, own in self.roles.items() if own == role]

    def first(self, count: int | None) -> "Index":
        lists = {key: v and v[:count] for key, v in self if not isinstance(v, dict)}
        attributes = {name: values[:count] for name, values in self.attributes.items()}
        return Index.model_construct(None, attributes=attributes, roles=self.roles, **lists)


class Origin(Request):
    """Where a dataset was packed from, by which a client can tell that it has changed."""

    path: Remark
    read_as: Literal["tiles", "labelled", "slides"]
    group_regex: Remark | None = None
    columns: StatedColumns = {}
    for_eva: bool = False
    most: Count | None = None  # of the items that were sampled
    state: Digest


class About(Request):
    """What was learnt in packing. It is no part of a dataset's identity."""

    columns: Annotated[dict[Remark, ColumnRole], Field(max_length=100_000)] = {}
    notes: Annotated[list[Remark], Field(max_length=MAX_REMARKS)] = []
    warnings: Annotated[list[Remark], Field(max_length=MAX_REMARKS)] = []
    sites: NonNegativeInt = 0
    details: Digest | None = Field(None, description="A blob of each item's site and attributes.")
    origin: Origin | None = None
    fingerprints: Digest | None = Field(None, description="A blob: a hash of each item's pixels.")
    is_separated: bool = Field(False, description="Groups and copies were looked for in it.")
    no_groups: bool = Field(False, description="Its items were declared independent.")


class TiledSlide(Request):
    name: FileName
    tiles: Count
    held_out: bool = False
    thumbnail: Digest
    scale: Count  # the side of a thumbnail's pixel, in the slide's
    coordinates: Digest  # a CSV table with a row for each tile, in the order of its shards


class Manifest(Request):
    format: Literal[1] = 1
    kind: DatasetKind
    layout: Literal["pannuke"] | None = Field(None, description="Where it changes the benchmark.")
    for_eva: bool = Field(False, description="Its images were resized as eva resizes them.")
    public: Label | None = Field(None, description="The public dataset that it is the whole of.")
    shards: Annotated[list[Shard], Field(min_length=1)]
    training: list[Shard] = Field([], description="For pre-training, in place of `shards`.")
    slides: list[TiledSlide] = []
    tiling: TilingSettings | None = Field(None, description="Of a benchmark that was slides.")
    index: Digest
    classes: dict[Label, NonNegativeInt] = {}
    splits: dict[Split, NonNegativeInt] = {}
    groups: NonNegativeInt = 0
    mpp: PositiveFloat | None = Field(None, description="Micrometres per pixel.")
    unpacked: NonNegativeInt = Field(0, description="Items that were left out by sampling.")
    about: About = About()

    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"about"}, exclude_defaults=True)

    @model_validator(mode="after")
    def _slides_fill_their_shards(self) -> Self:
        if self.kind == "slides":
            counts = [sum(shard.count for shard in bag) for bag in self.bags()]
            if counts != [slide.tiles for slide in self.slides]:
                raise ValueError("the shards do not hold the slides' tiles in turn")
        return self

    @property
    def count(self) -> int:
        return len(self.slides) if self.kind == "slides" else sum(map(self._items_in, self.shards))

    def with_index(self, index: Index, put: Callable[[bytes], str]) -> Self:
        """Give it another index of the same items. `put` stores a blob and gives its digest."""
        counts = {
            "splits": dict(Counter(index.splits or ())),
            "groups": len({*(index.groups or ())}),
        }
        digest = put(index.to_bytes())
        public = self.public if digest == self.index else None
        return self.model_copy(update={"index": digest, "public": public, **counts}, deep=True)

    def contents(self) -> str:
        """Say what `count` counts, and what it leaves out."""
        noun = {"tiles": "tile", "classes": "tile", "slides": "slide"}.get(self.kind, "image")
        text = counted(self.count, noun)
        if self.training:
            trained = sum(shard.count for shard in self.training)
            if self.slides and not any(slide.held_out for slide in self.slides):
                return f"{counted(trained, 'tile')} to train on, and none held out"
            return f"{text} held out for evaluation, and {trained:,} to train on"
        if self.kind in ("slides", "bags"):
            text += f", with {counted(sum(shard.count for shard in self.shards), 'tile')}"
        return f"{text} (a sample of {self.count + self.unpacked:,})" if self.unpacked else text

    def bags(self) -> list[list[Shard]]:
        """Return the shards of each slide, for the kind `slides`."""
        ends = list(accumulate(slide.tiles for slide in self.slides))
        bags: list[list[Shard]] = [[] for _ in range(len(ends) + 1)]
        for shard, end in zip(self.shards, accumulate(s.count for s in self.shards), strict=True):
            bags[bisect_left(ends, end)].append(shard)
        return [bag for bag in bags if bag]

    @property
    def training_shards(self) -> list[Shard]:
        return self.training or self.shards

    def sample_size(self, wanted: int | None) -> int:
        return min(self.count, wanted or self.count)

    def shards_for(self, wanted: int | None) -> list[Shard]:
        """Return the shards that hold the first `wanted` items, which are a random sample."""
        if wanted is None or self.kind == "slides":
            return self.shards
        shards, remaining = [], self.sample_size(wanted)
        for shard in self.shards:
            if remaining > 0:
                shards.append(shard)
            remaining -= self._items_in(shard)
        return shards

    def blobs(self) -> list[str]:
        shards = [digest for shard in self.shards + self.training for digest in shard.blobs()]
        slides = [blob for slide in self.slides for blob in (slide.thumbnail, slide.coordinates)]
        return [
            self.index,
            *shards,
            *slides,
            *filter(None, [self.about.details, self.about.fingerprints]),
        ]

    def _items_in(self, shard: Shard) -> int:
        return 1 if self.kind == "bags" else shard.count


class DatasetCreate(Named):
    manifest: Manifest


class DatasetInfo(Owned):
    count: int
    manifest: Manifest
    created_at: datetime


class SlideFiles(Request):
    name: FileName
    files: dict[FileName, Digest] = Field(
        {}, description="Uploads by relative path: the slide's own file, then any companions."
    )
    path: FileName | None = Field(None, description="Only an embedded server takes this instead.")
    fingerprint: Digest | None = None  # of the file at `path`, so that a changed one is tiled anew

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.files) == bool(self.path):
            raise ValueError("give either files or a path")
        if any(name.startswith("/") for name in self.files):
            raise ValueError("the files' paths must be relative")
        return self


class Region(Request):
    label: Label
    rings: list[list[tuple[float, float]]]  # x and y; a ring within another is a hole
    negative: bool = False  # it is cut out of the other regions of its label


class Regions(Request):
    regions: list[Region]
    from_bounds: bool = False  # QuPath counts from the corner of the scanned area


class Coordinates(Request):
    """The tiles that another program chose."""

    corners: list[tuple[int, int]]  # x and y, at the finest level
    size: Annotated[int, Field(ge=1, le=2**15)]  # in pixels of `level`
    level: Annotated[int, Field(ge=0)] = 0
    magnification: float | None = None  # of the finest level


class TileSettings(Request):
    mpp: Annotated[list[Mpp], Field(min_length=1, max_length=10)]
    slide_mpp: Mpp | None = Field(None, description="In place of what the slide states.")
    read_mpp: Mpp | None = Field(None, description="Tiles are shrunk from the level at this µm/px.")
    regions: Digest | None = Field(None, description="An upload of `Regions`, which label tiles.")
    coordinates: Digest | None = Field(None, description="An upload of the tiles to cut.")
    per_slide: Count | None = Field(1000, description="For each µm/px; null takes every tile.")
    seed: Seed = 0
    shard_tiles: Annotated[int, Field(ge=1, le=10_000)] = 1000


class Tiling(Request):
    slide: SlideFiles
    settings: TileSettings


class TilingSet(Named):
    """A dataset to train on, which is made when the last of its jobs ends."""

    jobs: Annotated[list[Id], Field(min_length=1, max_length=30_000)]
    held_out: list[FileName] = Field(description="The names of the slides for the rank metrics.")


class TilingResult(BaseModel):
    shards: list[Shard]  # none if the slide has no tissue
    mpp: list[float]  # those that gave a tile
    thumbnail: str
    scale: int
    coordinates: str
    notes: list[str]
