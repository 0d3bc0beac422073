"""What `select` was given, as sources with a name each."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from histopick.errors import InputError


def named_sources(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and given and all(map(_is_a_source, given.values())):
        return {str(name): source for name, source in given.items()}
    if not isinstance(given, list | tuple):
        return {"": given}
    if not given or not all(isinstance(source, str | os.PathLike) for source in given):
        raise InputError(
            "A list must hold paths or runs' names. Give several tables as a mapping, by name."
        )
    texts = [*dict.fromkeys(map(os.fspath, given))]
    paths = {text: Path(text).absolute() for text in texts if Path(text).exists()}
    names = dict(zip(paths, _short_names([*paths.values()]), strict=True))
    if len({*(every := [names.get(text, text) for text in texts])}) < len(texts):
        every = texts
    return dict(zip(every, texts, strict=True))


def _is_a_source(value: object) -> bool:
    """Tell a source from a column, which may map to single values, as in pandas's `to_dict`."""
    if isinstance(value, Mapping):
        return all(
            hasattr(column, "__len__") and not isinstance(column, str) for column in value.values()
        )
    return isinstance(value, str | os.PathLike) or hasattr(value, "columns")


def _short_names(paths: list[Path]) -> list[str]:
    """Name the paths without the folders and the file name that all of them share."""
    parts = [[*path.parent.parts, path.name if path.is_dir() else path.stem] for path in paths]
    for end in (0, -1):
        while parts and all(len(own) > 1 and own[end] == parts[0][end] for own in parts):
            for own in parts:
                own.pop(end)
    return ["/".join(own) for own in parts]
