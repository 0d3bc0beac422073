"""Open a checkpoint that the user has named, in the user's own process."""

from histopick._utils.environment import Environment
from histopick._utils.reporting import Reporter
from histopick.encoders import factories
from histopick.encoders.checkpoint import Checkpoint, read_checkpoint
from histopick.encoders.evidence import corrected, examined
from histopick.encoders.features import Features
from histopick.encoders.files import CheckpointFile
from histopick.encoders.weights import EncoderWeights
from histopick.schemas.readings import ReadOptions
from histopick.schemas.settings import EncoderSettings


def open_checkpoint(file: CheckpointFile, options: ReadOptions) -> Checkpoint:
    factories.allow(options.model)
    factories.trust_home(Environment().home)
    label = file.label if file.is_in_a_cache else None
    return corrected(examined(read_checkpoint(file.path, label, options)))


def open_branch(
    file: CheckpointFile,
    branch: str,
    options: ReadOptions,
    reporter: Reporter,
    overrides: EncoderSettings | None = None,
) -> EncoderWeights | Features:
    """Open a branch, and say what was assumed, and which stands in for one that the file lacks."""
    checkpoint = open_checkpoint(file, options)
    weights = checkpoint.branch(branch)
    for warning in checkpoint.reading.warnings(overrides):
        reporter.note(warning)
    if weights.name in {"student", "teacher"} - {branch} and not options.key:
        reporter.note(f"{file.label} has no {branch}, so its {weights.name} is used.")
    return weights
