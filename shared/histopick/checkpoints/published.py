"""Published pathology encoders whose files do not say how their makers use them.

The settings are from each maker's own loader or model card, as docs/checkpoints.md lists them.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from histopick.encoders.weights import Branch
from histopick.errors import InputError
from histopick.schemas.readings import Reading

_HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
_LUNIT = {"mean": [0.70322989, 0.53606487, 0.66096631], "std": [0.21716536, 0.26081574, 0.20723464]}
_BIOPTIMUS = {"mean": [0.707223, 0.578729, 0.703617], "std": [0.211883, 0.230117, 0.177517]}


class Published(NamedTuple):
    name: str
    pattern: str  # of its name on the hub, of a clone's folder, or of its released file
    widths: tuple[int, ...]
    settings: dict[str, Any] | None  # as under [encoder]; None if it cannot be scored as published
    is_bfloat16: bool = False


ENCODERS = (
    Published("CONCH", r"conch(v1[_.]5)?", (768, 1024), None),
    Published("Midnight", r"midnight(-12k)?", (1536,), _HALVES | {"pooling": "class_and_mean"}),
    Published("Kaiko's ViT", r"(kaiko[_-])?vit([sb](8|16)|l14)\.pth", (384, 768, 1024), _HALVES),
    Published("Lunit's DINO", r"dino_vit_small_patch(8|16)_ep200\.torch", (384,), _LUNIT),
    Published("H0-mini", r"h0-mini", (768,), _BIOPTIMUS | {"pooling": "class"}),
    Published("H-optimus", r"h-optimus-[01]", (1536,), _BIOPTIMUS),
    Published("Prov-GigaPath", r"prov-gigapath", (1536,), {"crop": 224 / 256}),
    Published("UNI2-h", r"uni2-h", (1536,), {"heads": 24, "pooling": "class"}, is_bfloat16=True),
)


def as_published(reading: Reading, path: Path, branches: Mapping[str, Branch]) -> Reading:
    """Correct the reading of a file that is one of them, by its name and its width."""
    folders = path.absolute().parents
    is_cached = len(folders) > 2 and folders[1].name == "snapshots"  # models--OWNER--NAME/
    folder = folders[2].name.rpartition("--")[2] if is_cached else folders[0].name
    is_a_models_folder = re.match(r"(pytorch_)?model([._-]|$)", path.name)
    name, weights = (
        folder if is_a_models_folder else path.name,
        next(iter(branches.values())).outline,
    )
    for own in ENCODERS:
        if re.fullmatch(own.pattern, name, re.I) and getattr(weights, "width", 0) in own.widths:
            break
    else:
        return reading
    if own.settings is None and reading.model:
        return reading
    if own.settings is None:
        raise InputError(
            f"{own.name} pools its tokens by attention, which is not read. Build it in a function, "
            "and give --model py:MODULE:FUNCTION, or give its features as a .npz."
        )
    stored = weights.architecture.model_dump(mode="json")
    changes = {key: value for key, value in own.settings.items() if value != stored.get(key)}
    settings = ", ".join(f"{key} = {value}" for key, value in changes.items())
    note = (
        f"By its name it is {own.name}, whose makers use {settings}. [encoder] can override that."
    )
    update = {
        "assumed": {k: v for k, v in reading.assumed.items() if k not in own.settings},
        "corrections": dict.fromkeys(branches, changes) if changes else {},
        "notes": [*reading.notes, note] if changes else reading.notes,
        "is_bfloat16": reading.is_bfloat16 or own.is_bfloat16,
    }
    return reading.model_copy(update=update)
