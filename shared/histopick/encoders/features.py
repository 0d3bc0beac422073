"""A `.npz` of features in place of weights, for a model that is not PyTorch's."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
from pydantic import BaseModel

from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit
from histopick._utils.text import truncated_list
from histopick.encoders.containers import DAMAGED, Tensors
from histopick.errors import InputError
from histopick.schemas.datasets import Manifest

Parts = tuple[str, ...]  # of a path


class Source(NamedTuple):
    """A dataset, and the folder, archive or table that it was packed from."""

    name: str
    path: str

    @classmethod
    def of(cls, name: str, manifest: Manifest) -> "Source":
        origin = manifest.about.origin
        return cls(name, origin.path if origin else name.rpartition("-")[0] or name)

    def is_above(self, folders: Parts) -> bool:
        own = PurePosixPath(self.path)
        nearest = (self.name, own.name, own.parent.name) if own.suffix else (self.name, own.name)
        return bool(folders) and (
            folders[-1] in nearest or bool(own.suffix and own.name in folders)
        )

    def file(self, tile: str) -> str:
        is_a_table = self.path.lower().endswith((".csv", ".tsv", ".xlsx", ".parquet"))
        return posixpath.normpath(posixpath.join(self.path, ".." if is_a_table else "", tile))


class FeatureSpec(BaseModel):
    kind: Literal["features"] = "features"
    width: int

    def stored(self) -> dict[str, Any]:
        return self.model_dump()

    def describe(self) -> str:
        return f"a table of {self.width} features for each tile"


@dataclass(frozen=True)
class Features:
    name: str
    architecture: FeatureSpec
    tensors: Tensors  # `features`, and `paths` as the bytes of a JSON list
    head_tensors: Tensors

    def of(self, paths: Sequence[str], source: Source) -> Array:
        """Look up (len(paths), width) features.

        Either side may have more of a path than the other.
        """
        features: Array = self.tensors["features"].numpy()[self._rows(paths, source)]
        return features

    def require_apart(self, datasets: Iterable[tuple[Sequence[str], Source]]) -> None:
        """Refuse to serve two datasets that may have other images under the same paths."""
        claims: dict[int, tuple[Source, str]] = {}
        for paths, source in datasets:
            for path, row in zip(paths, self._rows(paths, source), strict=True):
                other, its = claims.setdefault(row, (source, path))
                if other.path != source.path and other.file(its) != source.file(path):
                    raise InputError(
                        f"{other.name} and {source.name} both have a {path}, and the .npz has "
                        "features for only one. Give both, each under its dataset's folder."
                    )

    def _rows(self, paths: Sequence[str], source: Source) -> list[int]:
        rows = [self._row(_parts(path), source) for path in paths]
        if missing := [path for path, row in zip(paths, rows, strict=True) if row is None]:
            raise InputError(
                f"It has no features for {truncated_list(missing, 3)} of {source.name}. Its "
                "`paths` must name every tile of the suite, within its dataset or from its folder."
            )
        if len({*rows}) < len({*paths}):
            raise InputError(f"Its `paths` do not tell {source.name}'s tiles apart. Add folders.")
        return [row for row in rows if row is not None]

    def encoder(self, *settings: object) -> NoReturn:
        raise InputError("It holds features, and no model that could be given pixels.")

    embedder = encoder

    def overridden(self, overrides: object) -> "Features":
        return self

    def head(self) -> None:
        return None

    @cached_property
    def _rows_by_name(self) -> dict[str, dict[Parts, int]]:
        rows: dict[str, dict[Parts, int]] = defaultdict(dict)
        for row, path in enumerate(json.loads(self.tensors["paths"].numpy().tobytes())):
            rows[_parts(path)[-1]][_parts(path)] = row
        return rows

    def _row(self, wanted: Parts, source: Source) -> int | None:
        rows = self._rows_by_name.get(wanted[-1], {})
        found = [p for p in rows if p[-len(wanted) :] == wanted[-len(p) :]]
        own = [p for p in found if source.is_above(p[: -len(wanted)])]
        found = (
            own or [p for p in found if p == wanted] or [p for p in found if len(p) < len(wanted)]
        )
        if len(found) > 1:
            rivals = truncated_list(map("/".join, found))
            raise InputError(
                f"{'/'.join(wanted)} of {source.name} could be {rivals}. "
                "Begin each of its `paths` with the name of its dataset's folder."
            )
        return rows[found[0]] if found else None


def read_features(path: Path) -> tuple[Features, dict[str, Any]]:
    """Read the features, and the single numbers beside them, such as `epoch`."""
    try:
        with np.load(path) as file:
            size = sum(member.file_size for member in file.zip.infolist())
            check_limit("max_checkpoint_bytes", size, "it")
            names = [*file]
            arrays = {
                n: file[n] for n in names if n in ("features", "paths", "epoch", "step", "loss")
            }
    except (InputError, OSError):
        raise
    except Exception as error:  # numpy and zipfile raise nearly any type on a damaged file
        pickled = "it holds Python objects, which are not opened. Save `paths` with dtype=str."
        raise InputError(pickled if "Object arrays" in str(error) else DAMAGED) from error
    features, paths = (arrays.pop(name, np.zeros(())) for name in ("features", "paths"))
    is_a_table = features.ndim == 2 and features.size and features.dtype.kind in "fiu"
    if not (is_a_table and paths.dtype.kind in "US" and paths.shape == features.shape[:1]):
        raise InputError(
            "it must hold `features`, a row of numbers for each tile, and as many `paths`, as "
            f"`histopick embed` writes them. Its arrays are: {truncated_list(names) or 'none'}."
        )
    paths = np.strings.decode(paths, "utf-8") if paths.dtype.kind == "S" else paths
    paths, first = np.unique(paths, return_index=True)
    if len(paths) < len(features):
        raise InputError("it names a tile twice. Begin each path with its dataset's folder.")
    if not np.isfinite(features := features[first].astype(np.float32)).all():
        raise InputError("its features hold NaN or infinite values.")
    text = np.frombuffer(json.dumps(paths.tolist()).encode(), np.uint8)
    tensors = {"features": torch.from_numpy(features), "paths": torch.tensor(text)}
    numbers = {name: array.item() for name, array in arrays.items() if array.size == 1}
    return Features("features", FeatureSpec(width=features.shape[1]), tensors, {}), numbers


def _parts(path: str) -> Parts:
    return PurePosixPath(path.replace("\\", "/")).parts or ("",)
