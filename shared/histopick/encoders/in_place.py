"""Open weights of which no copy was stored, where their user keeps them."""

from pathlib import Path

from histopick._utils.files import digest_of_chunks
from histopick.encoders.checkpoint import Checkpoint, read_checkpoint
from histopick.errors import NotFoundError
from histopick.schemas.locations import Location
from histopick.schemas.readings import Reading

NO_COPY = "It was evaluated in place, so there is no copy."


def open_in_place(location: Location, digest: str, reading: Reading, version: int) -> Checkpoint:
    """Open the file if it still holds the weights of that digest.

    `reading` is how they were read.
    """
    if location.condition() == "gone":
        raise NotFoundError(
            f"{location.path} has gone. {NO_COPY} If it was moved, evaluate it where it is now, "
            "with this run's name."
        )
    options = reading.reading_options()
    checkpoint = read_checkpoint(Path(location.path), None, options, version=version)
    now = checkpoint.reading
    is_untouched = (now.source, now.architecture) == (location.state, reading.architecture)
    if not (is_untouched or digest_of_chunks(checkpoint.chunks()) == digest):
        what = "config" if now.source == location.state else "weights"
        raise NotFoundError(f"{location.path} no longer has the {what} that it had. {NO_COPY}")
    return checkpoint
