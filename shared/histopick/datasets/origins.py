"""The state of the files that a dataset was packed from."""

import hashlib
from functools import lru_cache

from histopick._utils.archives import is_archive
from histopick._utils.files import digest_of, fingerprint
from histopick.datasets.listing import Item, Listing, Sample
from histopick.schemas.datasets import Origin

ITEMS_AT_ONCE = 1000


def file_states(listing: Listing, items: list[Item]) -> list[object]:
    @lru_cache(maxsize=16)  # a container holds many items
    def state(name: str) -> object:
        try:
            return fingerprint(listing.root / name)
        except OSError:  # a broken link; decoding names it
            return name

    return [[i.name, i.row, *(state(name) for name in (i.path, i.mask) if name)] for i in items]


def origin_of(sample: Sample) -> Origin:
    listing, state = sample.listing, hashlib.sha256(str(sample.unpacked).encode())
    for start in range(0, len(sample.items), ITEMS_AT_ONCE):
        items = sample.items[start : start + ITEMS_AT_ONCE]
        state.update(digest_of([items, file_states(listing, items)]).encode())
    is_one_file = is_archive(listing.source.name)  # which need not be listed to tell
    return Origin(
        path=str(listing.source.absolute()),
        read_as="labelled" if listing.is_labelled else "tiles",
        group_regex=sample.group_regex,
        most=len(sample.items) if sample.unpacked else None,
        state=digest_of(fingerprint(listing.source)) if is_one_file else state.hexdigest(),
    )
