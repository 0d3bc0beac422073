"""A selection as Python shows it: at a prompt, in a notebook and as a DataFrame."""

import os
from typing import TYPE_CHECKING, Self

from rich.cells import cell_len

from histopick.schemas import selections
from histopick.selection.wording import (
    grounds,
    headline,
    number,
    on_averages,
    on_stopped,
    standings,
)

if TYPE_CHECKING:
    import pandas

    from histopick.render.charts.plot import Plot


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

    def plot(self, output: str | os.PathLike[str] | None = None) -> "Plot":
        """Plot the scores of its run or runs, with error bands.

        `output` is a PDF, SVG or PNG file.
        """
        from histopick.render.charts.plot import Plot  # the renderer is slow to import

        plot = Plot.of(self)
        if output is not None:
            plot.save(output)
        return plot

    def __repr__(self) -> str:
        rows = self._summary()
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)
            ).rstrip()
            for row in rows
        ]
        return "\n".join(
            [*self._headline(), "", *lines, *(["", *self._caveats()] if self._caveats() else [])]
        )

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
        parts = {"headline": self._headline(), "rows": self._summary(), "warnings": self._caveats()}
        return render("notebook.html", chart=chart, axis=self.axis, **parts)

    def _headline(self) -> list[str]:
        if not (best := self.recommended):
            return ["No checkpoint has a benchmark score yet."]
        due = ", for now" if self.provisional else ""
        return [f"{headline(self, best)}{due}.", *grounds(self, best), *on_averages(self)]

    def _summary(self) -> list[list[str]]:
        """Return a column for each choice and the final checkpoint, and a row for each metric."""
        if self.runs:
            header, rows = standings(self)
            return [header, *rows]
        chosen: dict[str, int] = {name: choice.epoch for name, choice in self.choices().items()}
        chosen |= {"final": self.recommended.final_epoch} if self.recommended else {}
        places = [self.table["epoch"].index(epoch) for epoch in chosen.values()]
        shown = [name for name, role in self.columns.items() if role != "ignored"] + self.held_out()
        return [
            ["", *chosen],
            [self.axis, *map(str, chosen.values())],
            *([name, *(number(self.table[name][row]) for row in places)] for name in shown),
        ]

    def _caveats(self) -> list[str]:
        errors = self.problems or ([on_stopped(self.stopped, self.axis)] if self.stopped else [])
        return [*(f"Error: {e}" for e in errors), *(f"Warning: {w}" for w in self.warnings)]
