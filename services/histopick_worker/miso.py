"""The `miso` job. It keeps its training after each epoch, for whichever worker goes on with it."""

from histopick._utils.files import scratch_folder
from histopick.encoders.checkpoint import read_checkpoint
from histopick.encoders.placement import worker_device
from histopick.miso.experiment import Experiment
from histopick.miso.networks import FrozenEncoder
from histopick.miso.sources import Source, check_sources
from histopick.schemas.miso import MisoRequest
from histopick_worker.attempt import Attempt

PROGRESS = "progress"


def miso(attempt: Attempt) -> None:
    with attempt.transaction() as (_, job):
        spec, blobs, team = MisoRequest.model_validate(job.spec), attempt.store.blobs, job.team_id
    settings, model = spec.settings(), None
    sources = [
        Source(i.name, blobs.local_path(team, i.digest), i.label, i.subject) for i in spec.images
    ]
    check_sources(settings, sources)
    if spec.weights:
        checkpoint = read_checkpoint(
            blobs.local_path(team, spec.weights), spec.model, is_private=True
        )
        model = FrozenEncoder(checkpoint.branch(spec.branch).encoder(), settings.seed)
    saved = job.artifacts.get(PROGRESS)
    experiment = Experiment(
        settings,
        sources,
        scratch_folder(attempt.store.settings.home),
        attempt.advance,
        save=lambda state: attempt.keep(None, {PROGRESS: blobs.put(team, state)}),
        saved=saved and blobs.local_path(team, saved).read_bytes(),
        device=worker_device(job.pool),
    )
    card, pictures = experiment.run(model, spec.weights and (spec.model or spec.weights[:12]))
    attempt.keep(card, {name: blobs.put(team, png) for name, png in pictures.items()})
