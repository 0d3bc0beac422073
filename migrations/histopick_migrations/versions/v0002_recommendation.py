"""Repeats, the axis of a run, and the direction of a reported metric."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("runs", sa.Column("repeats", sa.Integer()))
    op.add_column("runs", sa.Column("stated_axis", sa.String(16)))
    op.add_column("results", sa.Column("repeated", sa.JSON(), server_default="[]", nullable=False))
    op.add_column("metrics", sa.Column("direction", sa.String(16)))
    # Their scores are of one split, and must still be found.
    op.execute("UPDATE runs SET repeats = 1 WHERE suite IS NOT NULL")
    # So that each run gets its `recommended` alias.
    op.execute("UPDATE runs SET reconcile_at = created_at WHERE reconcile_at IS NULL")
