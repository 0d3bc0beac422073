"""Jobs have an order within their run, and a budget can screen a checkpoint on a small sample."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("delay", sa.Integer(), server_default="0", nullable=False))
    op.add_column("evaluations", sa.Column("sample_of", sa.Text(), nullable=True))
    op.add_column(
        "checkpoints",
        sa.Column("is_screened", sa.Boolean(), server_default=sa.false(), nullable=False),
    )
