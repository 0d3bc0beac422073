"""Pick the best checkpoint of a self-supervised pathology encoder."""

from importlib.metadata import version

import lazy_loader

__version__ = version("histopick")
# The names of __init__.pyi are loaded on first use, so that the import does not wait for torch.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
