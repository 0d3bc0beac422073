"""A `.npz` of features in place of weights, for a model that is not PyTorch's."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, NoReturn

from pydantic import BaseModel

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.encoders.base import Tensors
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


def _parts(path: str) -> Parts:
    return PurePosixPath(path.replace("\\", "/")).parts or ("",)
