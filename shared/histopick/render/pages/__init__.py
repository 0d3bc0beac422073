"""HTML that both the dashboard and the files for sending are made of. Values are always escaped."""

import base64
import shlex
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from histopick._utils.text import counted, duration, number, signed
from histopick.render.charts import MOST_DOTS, MOST_METRICS
from histopick.schemas.common import Position
from histopick.schemas.miso import BEST_RULE_CAVEAT
from histopick.schemas.selections import titled
from histopick.selection.summary import (
    OF_LOSSES,
    OF_QUALITIES,
    Summary,
    estimate,
    lost_parts,
    on_stopped,
    pick_title,
    qualities,
    remedies,
)


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = breakable, counted, duration, estimate, export_command, number, pick_title, signed
    environment.filters |= {f.__name__: f for f in (*formats, on_stopped)} | {"summary": Summary}
    environment.filters |= {f.__name__: f for f in (lost_parts, qualities, remedies, titled)}
    environment.globals |= {"of_losses": OF_LOSSES, "of_qualities": OF_QUALITIES}
    environment.globals |= {"most_dots": MOST_DOTS, "most_metrics": MOST_METRICS}
    environment.globals["best_rule_caveat"] = BEST_RULE_CAVEAT
    return environment


def render(template: str, **values: Any) -> str:
    return templates().get_template(template).render(values)


def breakable(name: str) -> Markup:
    """Mark a name so that a narrow cell breaks it between its words."""
    return Markup("_<wbr>").join(name.split("_"))


def export_command(run: str, at: Position) -> str:
    return shlex.join(["histopick", "export", run, f"--{at.axis}", str(at.number), "-o", "encoder"])


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
