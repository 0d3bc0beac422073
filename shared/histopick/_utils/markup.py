"""Text and tables for Markdown and LaTeX, in which users' names stay text."""

import re
from collections.abc import Iterable, Sequence

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}"}  # which the end of a row would take for its own
    | {"α": r"$\alpha$", "λ": r"$\lambda$", "τ": r"$\tau$", "μ": r"$\mu$", "β": r"$\beta$"}
)


def markdown(text: object) -> str:
    """Put text on one line, with nothing that Markdown or HTML would act on."""
    return re.sub(r"([\\`*\[\]<>|&~$#]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(text).split()))


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(map(markdown, line))} |\n" for line in lines)


def latex(text: object) -> str:
    """Put text on one line, with nothing that LaTeX would act on."""
    return " ".join(str(text).split()).translate(_LATEX)


def latex_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Write a LaTeX table that needs no package."""
    top, *body = (
        " & ".join(re.sub(r"(?<![\w-])-(?=\d+\.\d)", "$-$", latex(cell)) for cell in line) + r" \\"
        for line in (header, *rows)
    )
    start = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join([start, r"\hline", top, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
