"""A small chart that a method draws of one result."""

from typing import Annotated, Literal

from pydantic import Field

from histopick.schemas.common import Request, Value

CHART_SUFFIX = ".chart.json"  # of its name among a result's artifacts
MOST_POINTS = 2000


class Chart(Request):
    """For a checkpoint's page. Each point is (x, y, its series); for `bars`, x is a name.

    Its `title` and `caption` stand above it, and `x` and `y` name the axes.

    >>> points = [("tumour", 0.9, ""), ("stroma", 0.7, "")]
    >>> histopick.plugins.Chart(kind="bars", title="By class", x="", y="F1", points=points).y
    'F1'
    """

    kind: Literal["bars", "dots", "lines", "steps"]
    title: str
    caption: str = ""
    x: str
    y: str
    points: Annotated[list[tuple[Value | str, Value, str]], Field(max_length=MOST_POINTS)]
