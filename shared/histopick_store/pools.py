"""Which pool computes, where a request does not say."""

from histopick._utils.devices import has_gpu
from histopick.schemas.settings import Pool
from histopick_store.settings import StoreSettings


def default_pool(settings: StoreSettings) -> Pool:
    # A shared server's own machine says nothing about its workers.
    return settings.default_pool or ("gpu" if not settings.database_url and has_gpu() else "cpu")
