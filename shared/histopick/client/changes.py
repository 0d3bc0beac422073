"""Whether the files that a dataset was packed from are still as they were."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from histopick._utils.archives import is_archive
from histopick._utils.files import digest_of, fingerprint
from histopick.datasets.layouts import read_dataset
from histopick.datasets.origins import origin_of
from histopick.errors import InputError
from histopick.schemas.datasets import DatasetInfo, Origin
from histopick.slides.labelled import read_slide_set


def changed_since_packing(datasets: Iterable[DatasetInfo]) -> Iterator[str]:
    """Yield a warning for each dataset whose files have changed, if this machine has them."""
    for dataset in datasets:
        if (origin := dataset.manifest.about.origin) and _has_changed(origin):
            yield (
                f"{origin.path} has changed since it was packed as {dataset.name}: its files' "
                "names, sizes or times differ. The scores are still those of the old files. To "
                "score the new ones, give its path again, with all of the run's other "
                "benchmarks."
            )


def is_as_packed(origin: Origin, path: Path) -> bool:
    """Tell whether a path is the one that a dataset was packed from, and is unchanged since."""
    return Path(origin.path).resolve() == path.resolve() and not _has_changed(origin)


def _has_changed(origin: Origin) -> bool:
    path, regex = Path(origin.path), origin.group_regex
    try:
        if not path.exists():
            return False
        if is_archive(path.name):
            return digest_of(fingerprint(path)) != origin.state
        if origin.read_as == "slides":
            slides = read_slide_set(path, None if path.is_dir() else "slide")
            slides = slides.grouped_by(regex) if slides and regex else slides
            return slides is None or slides.origin().state != origin.state
        listed = read_dataset(path, labelled=origin.read_as == "labelled").sample(origin.most)
        sample = listed.grouped_by(regex) if regex else listed
        return sample is None or origin_of(sample).state != origin.state
    except InputError:  # it could be read then
        return True
    except OSError:
        return False
