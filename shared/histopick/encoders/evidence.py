"""Replace what a checkpoint's reader had to assume by what can be found out.

The stored weights keep the reader's guess, and so their digest. What is found goes into the
`Reading`, and from there into the protocols of the whole run.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from histopick.encoders.attention_heads import count_heads
from histopick.encoders.checkpoint import Checkpoint
from histopick.encoders.features import Features
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.schemas.readings import Reading
from histopick.schemas.settings import EncoderSettings


def reading_with(checkpoint: Checkpoint, find: Callable[[Branch], dict[str, Any]]) -> Reading:
    """Give its reading once `find` has told some of each branch's assumed settings."""
    reading = checkpoint.reading
    open_ones = {k: v for k, v in reading.assumed.items() if k not in reading.outdated}
    found = {
        name: {k: v for k, v in to_jsonable_python(find(branch)).items() if k in open_ones}
        for name, branch in checkpoint.branches.items()
    }
    corrections = {}
    for name, own in found.items():
        stored = open_ones | checkpoint.branches[name].outline.architecture.model_dump(mode="json")
        corrections[name] = {k: v for k, v in own.items() if v != stored[k]}
    assumed = {
        k: v for k, v in reading.assumed.items() if not all(k in own for own in found.values())
    }
    changes = {"assumed": assumed, "corrections": corrections if any(corrections.values()) else {}}
    return reading.model_copy(update=changes)


def examined(checkpoint: Checkpoint) -> Checkpoint:
    """Give it a reading with the attention heads that its weights show, if it states none."""
    if "heads" not in checkpoint.reading.assumed:
        return checkpoint
    counts: dict[object, int | None] = {}  # a teacher has its student's, if it is as large

    def heads_of(branch: Branch) -> dict[str, Any]:
        if (architecture := branch.outline.architecture) not in counts:
            counts[architecture] = count_heads(branch.load().tensors)
        return {"heads": counts[architecture]} if counts[architecture] else {}

    reading = reading_with(checkpoint, heads_of).model_copy(update={"is_examined": True})
    return replace(checkpoint, reading=reading)


def corrected(checkpoint: Checkpoint, reading: Reading | None = None) -> Checkpoint:
    """Apply the corrections of its reading, or of another checkpoint's, to its branches."""
    branches = {}
    for name, branch in checkpoint.branches.items():
        settings = EncoderSettings.checked((reading or checkpoint.reading).corrections_of(name))
        load = partial(_load, branch, settings)
        branches[name] = replace(branch, outline=branch.outline.overridden(settings), load=load)
    return replace(checkpoint, branches=branches)


def _load(branch: Branch, settings: EncoderSettings) -> EncoderWeights | Features:
    return branch.load().overridden(settings)
