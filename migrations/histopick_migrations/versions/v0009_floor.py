"""A run names the random weights that its checkpoints are set against."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("runs", sa.Column("floor", sa.Text(), nullable=True))
