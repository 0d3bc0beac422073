"""The report card as files."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path

from histopick._utils.files import atomic_write
from histopick.render.pages import data_url, render
from histopick.schemas.miso import ReportCard

PAGE, DOCUMENT = "report.html", "report.json"


def write_card(card: ReportCard, pictures: Mapping[str, bytes], folder: Path) -> None:
    urls = {name: data_url(png, "image/png") for name, png in pictures.items()}
    page = render("miso_report.html", card=card, urls=urls, made=date.today())
    for name, text in ((PAGE, page), (DOCUMENT, card.model_dump_json(indent=2))):
        with atomic_write(folder / name) as file:
            file.write(text.encode())
