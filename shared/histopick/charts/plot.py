"""A figure for a paper: each metric of one run or several, with error bands."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from histopick.charts import MOST_METRICS
from histopick.charts.rendering import Spec, rendered
from histopick.charts.style import COLOURS, CONFIG, INK, value_axis
from histopick.errors import InputError
from histopick.files import as_path, atomic_write
from histopick.schemas.selections import Columns, Selection

BAND = 1.96  # standard errors, on either side
FORMATS: dict[str, Literal["pdf", "svg", "png"]] = {".pdf": "pdf", ".svg": "svg", ".png": "png"}
GREY = "#b8bfca"


class Line(NamedTuple):
    run: str
    recommended: int | None
    table: Columns
    stderr: Columns


@dataclass(frozen=True, repr=False)
class Plot:
    spec: Spec  # in Vega-Lite

    @classmethod
    def of(cls, selection: Selection) -> "Plot":
        if selection.runs:
            lines = [Line(str(s.run), s.epoch, s.table, s.stderr) for s in selection.runs]
            names = [name for name in selection.runs[0].table if name != "epoch"]
        else:
            best = selection.recommended.epoch if selection.recommended else None
            lines = [Line(selection.run or "", best, selection.table, selection.stderr)]
            names = [name for name, role in selection.columns.items() if role != "ignored"]
            names += selection.held_out()
        if not names:
            raise InputError("There is no score to plot yet.")
        if len({standing.axis for standing in selection.runs}) > 1:
            raise InputError("Some of these runs go by epoch and some by step. Plot them apart.")
        names.sort(key=lambda name: selection.columns[name] == "rank")
        notes = [
            "Bands are 95% intervals of the measured scores. A ring marks a run's recommended "
            "checkpoint."
        ]
        notes += [f"{len(names) - MOST_METRICS} more metrics are not drawn."] * (
            len(names) > MOST_METRICS
        )
        panels = [_panel(name, lines, selection.axis) for name in names[:MOST_METRICS]]
        caption = {
            "text": notes,
            "orient": "bottom",
            "anchor": "start",
            "fontSize": 11,
            "fontWeight": "normal",
        }
        columns = 2 if len(panels) == 4 else 3
        return cls({"concat": panels, "columns": columns, "title": caption, "config": CONFIG})

    def save(self, output: str | os.PathLike[str]) -> None:
        path = Path(as_path(output, "The output"))
        if (form := FORMATS.get(path.suffix.lower())) is None:
            raise InputError(f"The output must end in .pdf, .svg or .png, and is {path}.")
        content = rendered(self.spec, form)
        with atomic_write(path) as file:
            file.write(content)

    def _repr_svg_(self) -> str:
        return rendered(self.spec, "svg").decode()


def _panel(name: str, lines: list[Line], axis: str) -> Spec:
    # The best get the colours, and are drawn last.
    others = f"{len(lines) - len(COLOURS)} more"
    groups = [line.run if place < len(COLOURS) else others for place, line in enumerate(lines)]
    points = []
    for place, line in reversed([*enumerate(lines)]):
        errors = line.stderr.get(name) if place < len(COLOURS) else None
        for row, (epoch, value) in enumerate(
            zip(line.table["epoch"], line.table[name], strict=True)
        ):
            if value is not None:
                reach = BAND * ((errors and errors[row]) or 0)
                point = {"run": groups[place], "line": -place, axis: epoch, "value": value}
                is_marked = epoch == line.recommended and place < len(COLOURS)
                points.append(
                    point | {"low": value - reach, "high": value + reach, "is_marked": is_marked}
                )
    legend = {
        "columns": 3,
        "symbolOpacity": 1,
        "symbolType": "stroke",
        "symbolStrokeWidth": 3,
        "labelLimit": 0,
    }
    scale = {"domain": [*dict.fromkeys(groups)], "range": [*COLOURS, GREY]}
    colour = {
        "field": "run",
        "title": None,
        "scale": scale,
        "legend": legend if groups[0] else None,
    }
    time: Spec = {"field": axis, "type": "quantitative", "title": axis.capitalize()}
    time |= {"scale": {"zero": False, "nice": False, "padding": 8}}
    time |= {
        "axis": {
            "tickMinStep": 1,
            "tickCount": 5,
            "format": "~s" if axis == "step" else "d",
            "grid": False,
        }
    }
    ends = {"y": value_axis(None) | {"field": "low"}, "y2": {"field": "high"}}
    is_lone = any(sum(value is not None for value in line.table[name]) == 1 for line in lines)
    return {
        "title": {"text": name, "fontSize": 12, "limit": 260, "color": INK},
        "width": 240,
        "height": 160,
        "data": {"values": points},
        "encoding": {
            "x": time,
            "y": value_axis(None),
            "color": colour,
            "detail": {"field": "line"},
        },
        "layer": [
            {"mark": {"type": "area", "opacity": 0.14}, "encoding": ends},
            *([{"mark": {"type": "rule", "opacity": 0.4}, "encoding": ends}] if is_lone else []),
            {"mark": {"type": "line", "strokeWidth": 1.6}},
            {
                "transform": [{"filter": "datum.is_marked"}],
                "mark": {"type": "point", "size": 70, "strokeWidth": 2, "opacity": 1},
            },
        ],
    }
