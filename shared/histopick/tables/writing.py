"""A metric table as CSV that reads back with the same values, roles and directions."""

import csv
import io
import re

from histopick.schemas.selections import Role
from histopick.tables import names
from histopick.tables.reading import INDEX_KEYS
from histopick.tables.runs import REPLICATE_KEYS, RUN_KEYS, SHAPE_KEYS
from histopick.tables.table import ScoreTable, assign_roles

# A name that begins with our guard gets another, so that taking one off is never wrong.
_GUARDED = re.compile(r"'*[=+\-@]")


def to_csv(table: ScoreTable) -> str:
    roles, filled = table.roles(), [n for n, c in table.columns.items() if c.known.any()]
    stated: dict[str, Role] = {}
    # Stating one score's role can change that of another of the same benchmark.
    while wrong := [n for n, role in assign_roles(filled, stated).items() if role != roles[n]]:
        stated |= {name: roles[name] for name in wrong}

    stated |= {name: roles[name] for name in roles if _looks_like_no_metric(name)}

    header: list[str] = [table.axis]
    for name, column in table.columns.items():
        remarks: list[str] = [stated[name]] if name in stated else []
        if column.votes and column.direction != names.direction(name, column.role):
            remarks.append(column.direction)
        header.append(f"{name} [{', '.join(remarks)}]" if remarks else name)

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(as_text, header))
    writer.writerows(zip(*table.to_columns().values(), strict=True))
    return text.getvalue()


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a user's text as a formula."""
    return f"'{cell}" if _GUARDED.match(cell) else cell


def _looks_like_no_metric(name: str) -> bool:
    """Tell whether a name would be read as no metric, so that its role has to be stated."""
    is_reserved = names.noun(name) in (*INDEX_KEYS, *RUN_KEYS, *REPLICATE_KEYS, *SHAPE_KEYS)
    is_decorated = " - " in name or name.lower().endswith(("__min", "__max", "]"))
    return is_reserved or is_decorated or not any(map(str.isalpha, name))
