"""Change a module in a process that we do not write, from a `sitecustomize` on its path."""

import pkgutil
import sys
from importlib.machinery import PathFinder


def after_import(name: str, function: str) -> None:
    """Call `module:function` once that module is loaded, if it ever is."""

    class Finder:
        @classmethod
        def find_spec(cls, wanted, path, target=None):
            if wanted != name:
                return None
            spec = PathFinder.find_spec(wanted, path)
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (
                load(module),
                pkgutil.resolve_name(function)(),
            )
            return spec

    sys.meta_path.insert(0, Finder)
