"""Store a result, whether a worker computed it or a file brought it."""

from sqlalchemy.orm import Session

from histopick.evaluation.result_files import StoredResult
from histopick_store.blobs.catalogue import Blobs
from histopick_store.database import insert
from histopick_store.models import Result


def has_result(db: Session, team: int, weights: str, protocol: str) -> bool:
    return db.get(Result, (team, weights, protocol)) is not None


def put_artifacts(blobs: Blobs, team: int, result: StoredResult) -> dict[str, str]:
    """Store the artifacts before the transaction that adds the result, since each takes its own."""
    return {name: blobs.put(team, content) for name, content in result.files.items()}


def add_result(db: Session, team: int, result: StoredResult, artifacts: dict[str, str]) -> None:
    row = result.model_dump(exclude={"format", "pool"}) | {"team_id": team, "artifacts": artifacts}
    db.execute(insert(db, Result).values(row).on_conflict_do_nothing())
