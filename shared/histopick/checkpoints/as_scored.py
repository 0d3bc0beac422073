"""A run's stored weights, as the one encoder that it scored. It needs no torch."""

import json
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from histopick._utils.files import Chunks
from histopick.encoders.architecture import Architecture, ModelSpec, checked, overridden
from histopick.schemas.suites import Suite

METADATA_KEY = "histopick"
MAX_HEADER_BYTES = 10**8  # as in the format's own reader


class Download(NamedTuple):
    suffix: str
    size: int
    chunks: Chunks


def suffix_of(start: bytes) -> str:
    """Return the suffix of a file that begins so. One that was uploaded as it is may be torch's."""
    return ".safetensors" if start[8:9] == b"{" else ".pth"


def as_scored(chunks: Chunks, size: int, suite: Suite) -> Download:
    """Keep only the encoder of the run's branch, with its [encoder] settings.

    Another program's file stays whole.
    """
    rest, start = iter(chunks), bytearray()
    for chunk in rest:
        start += chunk
        end = 8 + int.from_bytes(start[:8], "little")
        if len(start) > 8 and (len(start) >= end or end > MAX_HEADER_BYTES):
            break
    whole = Download(suffix_of(bytes(start[:9])), size, chain([bytes(start)], rest))
    settings = suite.settings().encoder
    try:
        header: dict[str, Any] = json.loads(start[8:end])
        description = json.loads(header.pop("__metadata__")[METADATA_KEY])
        name = (
            suite.branch
            if suite.branch in description["branches"]
            else next(iter(description["branches"]))
        )
        fields = description["branches"][name]
        spans = {
            key: range(*entry["data_offsets"])
            for key, entry in header.items()
            if key.startswith(f"{name}.") and not key.startswith(f"{name}.head.")
        }
    except (LookupError, StopIteration, TypeError, ValueError):
        return whole
    if fields.get("kind") != "features":
        own = checked(ModelSpec, fields) if "kind" in fields else checked(Architecture, fields)
        fields = overridden(own, settings).stored()
    description["branches"] = {name: fields}
    kept: dict[str, Any] = {"__metadata__": {METADATA_KEY: json.dumps(description, sort_keys=True)}}
    order, length = sorted(spans, key=lambda key: spans[key].start), 0
    for key in order:
        kept[key] = header[key] | {"data_offsets": [length, length := length + len(spans[key])]}
    text = json.dumps(kept, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    values = _within([spans[key] for key in order], chain([bytes(start[end:])], rest))
    return Download(
        whole.suffix, 8 + len(text) + length, chain([len(text).to_bytes(8, "little"), text], values)
    )


def _within(spans: list[range], chunks: Chunks) -> Iterator[bytes]:
    waiting, place = deque(spans), 0
    for chunk in chunks:
        while waiting and waiting[0].start < place + len(chunk):
            yield chunk[max(0, waiting[0].start - place) : waiting[0].stop - place]
            if waiting[0].stop > place + len(chunk):
                break
            waiting.popleft()
        place += len(chunk)
