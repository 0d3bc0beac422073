"""Results as files, by which machines that share only a folder pool their work.

Each is `WEIGHTS/PROTOCOL.zip`, named by the two digests, and appears whole. So any number of
processes may write them at once, and the same one twice.
"""

import math
import zipfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from histopick._utils.arrays import npz_bytes
from histopick._utils.files import atomic_write
from histopick.errors import DamagedError
from histopick.schemas.runs import CHART_SUFFIX
from histopick.schemas.settings import Pool
from histopick.scores.outcome import SAMPLES, Outcome

_DOCUMENT, _ARTIFACTS = "result.json", "artifacts/"


class StoredResult(BaseModel):
    format: Literal[1] = 1
    weights: str
    protocol_digest: str
    pool: Pool
    scores: dict[str, float | None]
    resampled: list[float | None]
    repeated: list[float | None]
    variant: str
    details: dict[str, Any]
    warnings: list[str]
    files: dict[str, bytes] = Field({}, exclude=True)

    @classmethod
    def of(cls, outcome: Outcome, weights: str, protocol: str, pool: Pool) -> Self:
        files = outcome.files | ({SAMPLES: npz_bytes(outcome.samples)} if outcome.samples else {})
        for number, chart in enumerate(outcome.charts, start=1):
            files[f"{number}{CHART_SUFFIX}"] = chart.model_dump_json().encode()
        return cls(
            weights=weights,
            protocol_digest=protocol,
            pool=pool,
            scores={k: v if math.isfinite(v) else None for k, v in outcome.scores.items()},
            resampled=_rounded(outcome.resampled),
            repeated=_rounded(outcome.repeated),
            variant=outcome.variant,
            details=outcome.details,
            warnings=outcome.warnings,
            files=files,
        )


@dataclass(frozen=True)
class ResultFiles:
    folder: Path

    def protocols(self, weights: str) -> set[str]:
        return {path.stem for path in (self.folder / weights).glob("*.zip")}

    def write(self, result: StoredResult) -> None:
        path = self._path(result.weights, result.protocol_digest)
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_DOCUMENT, result.model_dump_json())
            for name, content in result.files.items():
                archive.writestr(_ARTIFACTS + name, content)

    def read(self, weights: str, protocol: str) -> StoredResult | None:
        """Read a result, or return None if there is none."""
        if not (path := self._path(weights, protocol)).exists():
            return None
        result = _read(path)
        if (result.weights, result.protocol_digest) != (weights, protocol):
            raise DamagedError(f"{path} is another result under this name, and is not used.")
        return result

    def usual_pool(self) -> Pool | None:
        """Return the pool that most results were computed in."""
        pools = Counter[Pool]()
        for path in self.folder.glob("*/*.zip"):
            with suppress(DamagedError):
                pools[_read(path, with_files=False).pool] += 1
        return next((pool for pool, _ in pools.most_common()), None)

    def _path(self, weights: str, protocol: str) -> Path:
        return self.folder / weights / f"{protocol}.zip"


def _read(path: Path, *, with_files: bool = True) -> StoredResult:
    try:
        with zipfile.ZipFile(path) as archive:
            result = StoredResult.model_validate_json(archive.read(_DOCUMENT))
            names = [name for name in archive.namelist() if with_files and name != _DOCUMENT]
            result.files = {name.removeprefix(_ARTIFACTS): archive.read(name) for name in names}
    except Exception as error:  # zipfile raises many types
        raise DamagedError(
            f"{path} is damaged, unreadable or from a newer histopick, and is not used."
        ) from error
    return result


def _rounded(scores: list[float]) -> list[float | None]:
    return [round(score, 6) if math.isfinite(score) else None for score in scores]
