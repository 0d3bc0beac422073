"""A checkpoint knows where its file lies. A run that has a suite keeps its float32 decoder."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("checkpoints", sa.Column("location", sa.JSON(none_as_null=True)))
    for table, name in (("checkpoints", "in_place"), ("runs", "mixed_precision")):
        op.add_column(
            table, sa.Column(name, sa.Boolean(), server_default=sa.false(), nullable=False)
        )
    op.execute("UPDATE runs SET mixed_precision = true WHERE suite IS NULL")
