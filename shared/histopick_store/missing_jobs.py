"""The jobs that some checkpoints need for some evaluations."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from histopick.evaluation.planning import total_work
from histopick.schemas.datasets import Manifest
from histopick.schemas.jobs import ACTIVE_STATES, JobKind
from histopick_store.models import Checkpoint, Evaluation, Job, Run
from histopick_store.results import results_of
from histopick_store.specs import BAG, EvaluateSpec
from histopick_store.store import wake_after_commit


@dataclass(frozen=True)
class Queue:
    """A run's jobs that could move a pick, or those that could not; perhaps of one checkpoint."""

    db: Session
    run: Run
    affects_pick: bool
    only: Checkpoint | None = None

    def sync(self, wanted: Mapping[Checkpoint, list[Evaluation]], *, may_add: bool = True) -> None:
        """Withdraw the jobs that are not wanted, and add those that are lacking."""
        by_id = {checkpoint.id: checkpoint for checkpoint in wanted}
        known, jobs = self._jobs(), defaultdict(list)
        # After the jobs: one that ends in between is then seen in at least one of the two.
        is_asked = any(wanted.values())
        scored = results_of(self.db, self.run, Checkpoint.id.in_(by_id)) if is_asked else {}
        for job in known:
            checkpoint = by_id.get(job.checkpoint_id or 0)
            # Its results may have come from elsewhere, and no worker here may be able to run it.
            is_spent = job.state not in ("running", "done") and all(
                (job.spec["weights"], digest) in scored for digest in job.spec["protocols"].values()
            )
            if checkpoint and not is_spent and self._serves(job, checkpoint, wanted[checkpoint]):
                jobs[checkpoint].append(job)
                if job.state in ACTIVE_STATES:
                    wake_after_commit(self.db, job.pool)
            elif job.state != "done":
                self.db.delete(job)
        if not may_add:
            return

        for checkpoint, evaluations in wanted.items():
            # A failed or cancelled job covers its evaluations too: only the user retries it.
            covered = {
                n for j in jobs[checkpoint] if j.kind == "evaluate" for n in j.spec["protocols"]
            }
            due = defaultdict(list)
            for e in evaluations:
                if e.name not in covered and (checkpoint.weights, e.protocol_digest) not in scored:
                    due[e.dataset_id].append(e)
            for together in due.values():
                if together[0].dataset.manifest["kind"] == "slides":
                    self._add_slide_jobs(checkpoint, together, jobs[checkpoint])
                else:
                    work = total_work(evaluation.work for evaluation in together)
                    self._add("evaluate", checkpoint, self._spec(checkpoint, together), work)

    def _jobs(self) -> list[Job]:
        """List the jobs that are unfinished, and those that hold a bag."""
        query = select(Job).filter_by(run_id=self.run.id, affects_pick=self.affects_pick)
        query = query.filter_by(checkpoint_id=self.only.id) if self.only else query
        is_relevant = (Job.kind == "evaluate") & (Job.state != "done") | (Job.kind == "embed")
        return list(self.db.scalars(query.where(is_relevant)))

    def _serves(self, job: Job, checkpoint: Checkpoint, evaluations: list[Evaluation]) -> bool:
        spec = EvaluateSpec.model_validate(job.spec)
        wanted = {
            (e.name, e.protocol_digest) for e in evaluations if e.dataset_id == spec.dataset_id
        }
        same_task = spec.weights == checkpoint.weights and job.pool == self.run.pool
        return same_task and wanted.issuperset(spec.protocols.items())

    def _add_slide_jobs(
        self, checkpoint: Checkpoint, evaluations: list[Evaluation], jobs: list[Job]
    ) -> None:
        """Add a job to embed each slide and, when those are done, one to learn from their bags."""
        spec = self._spec(checkpoint, evaluations)
        embedding = {j.spec["slide"]: j for j in jobs if j.spec["dataset_id"] == spec.dataset_id}
        if not embedding:
            slides = Manifest.model_validate(evaluations[0].dataset.manifest).slides
            for number, slide in enumerate(slides):
                self._add(
                    "embed", checkpoint, spec.model_copy(update={"slide": number}), slide.tiles
                )
        elif all(job.state == "done" for job in embedding.values()):
            spec.bags = [embedding[number].artifacts[BAG] for number in sorted(embedding)]
            splits = sum(e.protocol.spec["settings"].get("splits", 1) for e in evaluations)
            self._add("evaluate", checkpoint, spec, splits)

    def _spec(self, checkpoint: Checkpoint, evaluations: list[Evaluation]) -> EvaluateSpec:
        return EvaluateSpec(
            weights=str(checkpoint.weights),
            dataset_id=evaluations[0].dataset_id,
            protocols={evaluation.name: evaluation.protocol_digest for evaluation in evaluations},
        )

    def _add(self, kind: JobKind, checkpoint: Checkpoint, spec: EvaluateSpec, work: int) -> None:
        doing = "Evaluating" if spec.slide is None else f"Embedding slide {spec.slide + 1} for"
        job = Job(
            team_id=self.run.team_id,
            run_id=self.run.id,
            checkpoint_id=checkpoint.id,
            kind=kind,
            title=f"{doing} {self.run.axis} {checkpoint.epoch}",
            affects_pick=self.affects_pick,
            pool=self.run.pool,
            spec=spec.model_dump(),
            work=work,
        )
        self.db.add(job)
        wake_after_commit(self.db, job.pool)
