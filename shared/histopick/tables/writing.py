"""A metric table as CSV that reads back with the same values, roles and directions."""

import csv
import io

from histopick.schemas.selections import Role
from histopick.tables import names
from histopick.tables.columns import assign_roles
from histopick.tables.table import MetricTable

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(table: MetricTable) -> str:
    roles, filled = table.roles(), [n for n, c in table.columns.items() if c.known.any()]
    stated: dict[str, Role] = {}
    # Stating one score's role can change that of another of the same benchmark.
    while wrong := [n for n, role in assign_roles(filled, stated).items() if role != roles[n]]:
        stated |= {name: roles[name] for name in wrong}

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
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
