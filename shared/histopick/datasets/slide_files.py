"""Find the slide files that a user means."""

from collections.abc import Iterable
from pathlib import Path

from histopick._utils.files import walk
from histopick.errors import InputError

SLIDE_SUFFIXES = (
    *(".svs", ".tif", ".tiff", ".ndpi", ".scn", ".mrxs", ".bif", ".svslide", ".vms", ".vmu"),
    *(".czi", ".dcm", ".avs"),
)


def find_slides(sources: Iterable[Path], *, may_be_none: bool = False) -> dict[str, Path]:
    """Find the slides, and name each for its file, or for its path below the given folder."""
    slides: dict[str, Path] = {}
    for source in sources:
        names = [source.name] if source.is_file() else _slides_below(source)
        if not (names or may_be_none):
            raise InputError(f"{source} holds no slides ({', '.join(SLIDE_SUFFIXES)}).")
        for name in names:
            path = (source if source.is_file() else source / name).resolve()
            if path not in slides.values() and slides.setdefault(name, path) != path:
                raise InputError(
                    f"{slides[name]} and {path} have the same name. Give the folder above both."
                )
    return slides


def companions(slide: Path) -> list[Path]:
    """Return the other files that OpenSlide reads, for the formats that have any."""
    suffix = slide.suffix.lower()
    if suffix == ".mrxs" and (folder := slide.with_suffix("")).is_dir():
        return [folder / name for name in sorted(walk(folder))]
    pattern = {".dcm": f"*{slide.suffix}", ".vms": f"{slide.stem}*", ".vmu": f"{slide.stem}*"}
    beside = slide.parent.glob(pattern[suffix]) if suffix in pattern else ()
    return sorted(path for path in beside if path != slide and path.is_file())


def _slides_below(folder: Path) -> list[str]:
    slides: dict[object, str] = {}
    for name in sorted(walk(folder)):
        if name.lower().endswith(SLIDE_SUFFIXES):
            # A DICOM slide is a folder with a file for each level.
            slides.setdefault(Path(name).parent if name.lower().endswith(".dcm") else name, name)
    return list(slides.values())
