"""MISO (Machiraju, Plevritis and Mallick, 2022): does a patch classifier find the right objects?"""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histopick._utils.environment import Environment
from histopick._utils.files import atomic_write, scratch_folder
from histopick.render.pages import data_url, render
from histopick.schemas.miso import ReportCard, miso_settings

__all__ = ["run"]


if TYPE_CHECKING:
    from torch import nn
PAGE, DOCUMENT = "report.html", "report.json"


def run(
    scenario: str,
    *,
    model: "nn.Module | None" = None,
    profile: str = "paper",
    config: Mapping[str, Any] | None = None,
    images: str | os.PathLike[str] | None = None,
    group_regex: str | None = None,
    output: str | os.PathLike[str] | None = None,
) -> ReportCard:
    """Train a model on a scenario, in place, and score it and its explanations.

    `model` maps (N, 1, P, P) patches in [0, 1] to (N, 2) logits; `epochs = 0` leaves it as it is.
    `images` are bitmaps, or MISO-2's labelled images. `output` is a folder for the report card.

    `group_regex` finds the subject in those images' names. `profile` is `paper` or `quick`, and
    `config` overrides it, as the `[miso]` table of a config file does.

    >>> histopick.miso.run("EVP", profile="quick", config=tiny).settings.scenario
    'EVP'
    """
    from histopick.miso.experiment import Experiment
    from histopick.miso.sources import find_sources

    settings = miso_settings(scenario, profile, config or {})
    sources = find_sources(settings, Path(images) if images else None, group_regex)
    experiment = Experiment(settings, sources, scratch_folder(Environment().home))
    card, pictures = experiment.run(model, None if model is None else type(model).__name__)
    if output:
        write_card(card, pictures, Path(output))
    return card


def write_card(card: ReportCard, pictures: Mapping[str, bytes], folder: Path) -> None:
    urls = {name: data_url(png, "image/png") for name, png in pictures.items()}
    page = render("miso_report.html", card=card, urls=urls, made=date.today())
    for name, text in ((PAGE, page), (DOCUMENT, card.model_dump_json(indent=2))):
        with atomic_write(folder / name) as file:
            file.write(text.encode())
