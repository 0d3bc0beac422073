"""A selection as Python shows it: at a prompt, in a notebook and as a DataFrame."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from rich.cells import cell_len

from histopick.render.comparison import Metrics
from histopick.schemas import explanations, selections
from histopick.selection.summary import Summary, qualities, remedies, what_changed

if TYPE_CHECKING:
    import pandas

    from histopick.render.charts.plots import Plot


class Selection(selections.Selection):
    @classmethod
    def of(cls, selection: selections.Selection) -> Self:
        return cls(**dict(selection))

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return a row for each checkpoint, indexed by its epoch or step, and a column for each
        metric.
        """
        import pandas  # slow to import

        index = pandas.Index(self.table["epoch"], name=self.axis)
        return pandas.DataFrame(
            {name: self.table[name] for name in self.columns}, index, dtype=float
        )

    def plot(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        metrics: Metrics = (),
        names: Mapping[str, str] | None = None,
    ) -> "Plot":
        """Plot the scores of its run or runs, with error bands.

        `output` is a PDF, SVG or PNG file. `metrics` chooses the panels, as in `compare`. `names`
        maps runs to their names in the legend, and runs of one name share a colour.
        """
        from histopick.render.charts.plots import Plot  # the renderer is slow to import

        plot = Plot.of(self, metrics, names)
        if output is not None:
            plot.save(output)
        return plot

    def __repr__(self) -> str:
        headline, rows, caveats = self._parts()
        return _paragraphs(headline, _aligned(rows), caveats)

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        from histopick.render.charts.figures import (
            selection_figures,
        )  # the renderer is slow to import
        from histopick.render.charts.rendering import MEDIA_TYPES, rendered
        from histopick.render.pages import data_url, render

        spec = selection_figures(self).get("metrics") if self.table["epoch"] else None
        spec = self.plot().spec if self.runs else spec
        chart = spec and data_url(rendered(spec, "svg"), MEDIA_TYPES["svg"])
        parts = dict(zip(("headline", "rows", "warnings"), self._parts(), strict=True))
        return render("notebook.html", chart=chart, axis=self.axis, **parts)

    def _parts(self) -> tuple[list[str], list[list[str]], list[str]]:
        """Return the sentences above the table, its rows, and the sentences below it."""
        summary, due = Summary(self), ", for now" if self.provisional and self.recommended else ""
        header, rows = summary.standings if self.runs else summary.choices
        errors = self.problems or filter(None, [summary.stopped])
        caveats = [*(f"Error: {e}" for e in errors), *(f"Warning: {w}" for w in self.warnings)]
        headline = [*filter(None, [summary.alarm]), f"{summary.headline}{due}.", *summary.grounds]
        return headline, [header, *rows], caveats


class Explanation(explanations.Explanation):
    provisional: bool = False
    warnings: list[str] = []  # of its selection

    def caveats(self) -> list[str]:
        due = ["Provisional: scores are still due, so no class or site is named yet."]
        return [*(f"Warning: {warning}" for warning in self.warnings), *due * self.provisional]

    def __repr__(self) -> str:
        header, rows = qualities(self)
        alarm = [*filter(None, [self.alarm])]
        return _paragraphs(
            alarm, _aligned([header, *rows]), remedies(self), what_changed(self), self.caveats()
        )

    def __str__(self) -> str:
        return repr(self)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]


def _paragraphs(*parts: list[str]) -> str:
    return "\n\n".join("\n".join(part) for part in parts if part)
