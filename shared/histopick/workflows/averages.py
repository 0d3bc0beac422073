"""Score the means of a run's last checkpoints, and of those around its recommended one."""

from histopick.client import Client
from histopick.encoders.discovery import AVERAGE_PREFIX
from histopick.errors import InputError
from histopick.schemas.selections import Selection, SelectionRequest
from histopick.selection.averages import windows
from histopick.workflows.comparison import reference_run


def add_averages(client: Client, selection: Selection, count: int) -> None:
    api, best = client.api, selection.recommended
    run = api.run(str(selection.run))
    epochs = [checkpoint.epoch for checkpoint in api.checkpoints(run.id) if checkpoint.weights]
    if not best or len(epochs) < 2:
        selection.warnings.append(
            "No average was made: it takes two checkpoints, and their scores."
        )
        return
    if len(epochs) < count:
        selection.warnings.append(
            f"The average is of all {len(epochs)} checkpoints, and not of {count}."
        )
    stretches = {(own[0], own[-1]): None for own in windows(epochs, best.epoch, count).values()}
    for source in (f"{AVERAGE_PREFIX}{run.name}@{first}..{last}" for first, last in stretches):
        try:
            reference_run(client, source, run.id, selection.problems)
        except InputError as error:
            selection.problems.append(f"{source}: {error}")
    selection.averages = api.select(SelectionRequest(run=run.id, store=False)).averages
