"""Checkpoints that histopick makes for itself, kept in the home's cache."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from histopick._utils.environment import Environment
from histopick._utils.files import cache_of, digest_of, scratch_folder
from histopick.encoders.checkpoint import Checkpoint


def cached_checkpoint(key: object, make: Callable[[], Checkpoint]) -> Path:
    """Return a file in the home's cache, which is made if it is not there."""
    home = Environment().home
    if not (path := cache_of(home) / "blobs" / digest_of(key)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch_folder(home)) as staging:
            make().save(new := Path(staging, "weights"))
            new.replace(path)
    return path
