"""A run knows whether its trainer is still adding checkpoints."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column(
        "runs", sa.Column("in_training", sa.Boolean(), server_default=sa.false(), nullable=False)
    )
