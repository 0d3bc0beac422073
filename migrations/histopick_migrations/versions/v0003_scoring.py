"""An evaluation holds what reading its results takes, so that it outlives its method."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# The role, score and extras of each method that could be stored before.
METHODS = {
    "rankme": ("rank", "rankme", []),
    "lidar": ("rank", "lidar", []),
    "alpha_req": ("rank", "alpha_req", []),
    "linear": ("classification", "f1", ["balanced_accuracy", "auc", "knn_accuracy", "ece"]),
    "attention": ("classification", "f1", ["balanced_accuracy", "auc", "ece"]),
    "logistic": ("classification", "auc", ["f1", "balanced_accuracy", "ece"]),
    "slide": ("classification", "auc", []),
    "nuclei": ("segmentation", "aji", ["pq", "dice"]),
}


def upgrade() -> None:
    op.add_column(
        "evaluations", sa.Column("scoring", sa.JSON(), server_default="{}", nullable=False)
    )
    protocols = sa.table("protocols", sa.column("digest"), sa.column("spec", sa.JSON()))
    evaluations = sa.table(
        "evaluations", sa.column("protocol_digest"), sa.column("scoring", sa.JSON())
    )
    for digest, spec in op.get_bind().execute(sa.select(protocols)).all():
        role, score, extras = METHODS[spec["method"]]
        direction = "near_one" if score == "alpha_req" else "higher"
        scoring = {"role": role, "score": score, "direction": direction, "extras": extras}
        own = evaluations.update().where(evaluations.c.protocol_digest == digest)
        op.get_bind().execute(own.values(scoring=scoring))
