"""What was read from names, messages and a run's age is now stated in the rows themselves."""

import re
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

Document = dict[str, Any]
# The last that matches a column's name is its kind.
KINDS = {
    "loss": r"(train_)?loss",
    "extra": r"extra_.*",
    "held_out": r"held_out_.*",
    "noise": r".+_stderr(_paired|_correlation)?|extra_.+_(dataset|in_(seed|fold)_.+)",
}


def upgrade() -> None:
    op.add_column(
        "evaluations",
        sa.Column("is_held_out", sa.Boolean(), server_default=sa.false(), nullable=False),
    )
    op.execute("UPDATE evaluations SET is_held_out = true WHERE substr(name, 1, 9) = 'held_out_'")
    is_float32 = "NOT mixed_precision AND \"precision\" != 'float32'"
    _rewrite("runs", "suite", is_float32, _with_a_float32_decoder)
    op.drop_column("runs", "mixed_precision")
    _rewrite("selections", "document", "true", _with_notices_and_kinds)
    _rewrite("checkpoints", "reading", "file LIKE 'avg:%'", _without_a_wrong_average)


def _rewrite(name: str, column: str, where: str, change: Callable[[Document], Document]) -> None:
    table, db = sa.table(name, sa.column("id"), sa.column(column, sa.JSON())), op.get_bind()
    for row in db.scalars(sa.select(table.c.id).where(sa.text(where))).all():
        if document := db.scalar(sa.select(table.c[column]).where(table.c.id == row)):
            db.execute(table.update().where(table.c.id == row).values({column: change(document)}))


def _with_a_float32_decoder(suite: Document) -> Document:
    config = suite.get("config", {})
    nuclei = {"mixed_precision": False} | (config.get("nuclei") or {})
    return suite | {"config": config | {"nuclei": nuclei}}


def _with_notices_and_kinds(selection: Document) -> Document:
    notices = [
        {"code": "uncoded", "text": text, "level": level}
        for level in ("warning", "note")
        for text in selection.get(f"{level}s", [])
    ]
    kinds = {
        name: kind
        for name in selection["columns"]
        for kind, pattern in KINDS.items()
        if re.fullmatch(pattern, name.lower())
    }
    return selection | {"notices": notices, "kinds": kinds}


def _without_a_wrong_average(reading: Document) -> Document:
    """Detach from its run an average whose BatchNorm statistics were averaged too."""
    is_wrong = any(note.startswith("BatchNorm") for note in reading.get("notes", []))
    return reading | {"source": None} if is_wrong else reading
