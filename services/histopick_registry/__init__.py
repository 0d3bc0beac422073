"""The registry service: runs, checkpoints, datasets, uploads and jobs."""

from histopick_registry.routes import (
    checkpoints,
    datasets,
    jobs,
    losses,
    metrics,
    miso,
    picks,
    runs,
    teams,
    tilings,
    training,
    uploads,
)

_RESOURCES = (
    runs,
    checkpoints,
    metrics,
    picks,
    losses,
    training,
    datasets,
    uploads,
    tilings,
    miso,
    jobs,
    teams,
)
ROUTERS = [resource.router for resource in _RESOURCES]
