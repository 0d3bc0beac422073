"""`py:MODULE:FUNCTION`. Files and servers name these too, so one runs only if it is trusted:

it is installed under the entry points `histopick.models`, or this user has named it.
"""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from histopick._utils.files import Memo, digest_of_file
from histopick.errors import InputError

PREFIX, GROUP = "py:", "histopick.models"


class _Named(BaseModel):
    format: Literal[1] = 1
    folder: str | None  # from which its module is imported; None for a script or a notebook


_named: dict[str, _Named] = {}
_homes: set[Path] = set()


def allow(model: str | None, home: Path | None = None) -> None:
    """Trust a name that the user has just given. With a home, its worker may run it too."""
    if not (model and model.startswith(PREFIX)):
        return
    top = model.removeprefix(PREFIX).partition(":")[0].partition(".")[0]
    _add_to_path(str(Path.cwd()))
    spec = None if top == "__main__" else importlib.util.find_spec(top)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    _named[model] = _Named(folder=next((str(Path(p).parent) for p in places or () if p), None))
    function_named(model)
    if home and _named[model].folder is None:
        raise InputError(f"A worker cannot import {model}. Put the function in a file of its own.")
    if home:
        Memo(home / "factories").put(model, _named[model])


def trust_home(home: Path) -> None:
    """Trust what a home has allowed. Call it only in the processes of the home's own user."""
    _homes.add(home)


def function_named(model: str) -> Callable[[], object]:
    name = model.removeprefix(PREFIX)
    remembered = (Memo(home / "factories").get(model, _Named) for home in _homes)
    if named := _named.get(model) or next(filter(None, remembered), None):
        _add_to_path(named.folder)
    elif not any(entry.value == name for entry in entry_points(group=GROUP)):
        raise InputError(
            f"{model} would build it, and was not run. If you trust that function, name it with "
            f"--model. A shared worker needs it installed, under the entry points {GROUP}."
        )
    try:
        function: Callable[[], object] = pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"{model} could not be imported ({error!r}). Its module must be installed, on "
            "PYTHONPATH or in the working folder."
        ) from error
    return function


@cache  # as Python keeps the module that it first imported
def code_digest(model: str) -> str | None:
    module = sys.modules.get(getattr(function_named(model), "__module__", ""))
    file = Path(getattr(module, "__file__", None) or "")
    return digest_of_file(file) if file.is_file() else None


def _add_to_path(folder: str | None) -> None:
    if folder and folder not in sys.path:
        sys.path.append(folder)  # last, so that a `random.py` there shadows nothing
