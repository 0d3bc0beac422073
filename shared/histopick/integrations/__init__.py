"""Callbacks for trainers. Each module imports its trainer when it is first used."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["lightning", "transformers"])
