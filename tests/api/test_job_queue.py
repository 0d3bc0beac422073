from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text, update

from histopick import InputError
from histopick_store import job_queue
from histopick_store.models import Base, Job
from histopick_worker.attempt import Attempt
from histopick_worker.evaluate import evaluate


def expire_leases(store):
    with store.transaction() as db:
        db.execute(update(Job).values(lease=datetime(2000, 1, 1, tzinfo=UTC)))
        job_queue.requeue_expired(db, store.settings)


def test_each_job_is_claimed_once(lab, run):
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: lab.claim(), range(8)))
    assert sorted(filter(None, claims)) == [(1, 1), (2, 1)]


def test_a_live_lease_is_left_alone_and_an_expired_one_is_fenced(lab, run):
    stale = lab.claim()
    with lab.store.transaction() as db:
        job_queue.requeue_expired(db, lab.store.settings)
    assert len(lab.jobs("running")) == 1

    expire_leases(lab.store)
    assert lab.claim() == (stale.job_id, 2)
    with pytest.raises(job_queue.LostClaimError):
        evaluate(Attempt(lab.store, stale))
    assert lab.metrics(run)["rankme"] == [None, None]


def test_a_job_that_keeps_losing_its_worker_fails_until_it_is_retried(lab, run):
    for _ in range(3):
        assert lab.claim().job_id == 1
        expire_leases(lab.store)
    assert "last of 3 tries" in lab.call("GET", "/jobs/1")["error"]
    lab.call("POST", "/jobs/1/retry")
    lab.work()
    assert len(lab.jobs("done")) == 2
    assert "Queued again on request" in lab.call("GET", "/jobs/1/log")["log"]
    lab.refusal(409, "POST", "/jobs/1/retry")
    lab.refusal(409, "POST", "/jobs/1/cancel")


def test_a_cancelled_job_stays_cancelled(lab, run):
    claim = lab.claim()
    lab.call("POST", f"/jobs/{claim.job_id}/cancel")
    with pytest.raises(job_queue.LostClaimError):
        evaluate(Attempt(lab.store, claim))
    lab.call("POST", f"/runs/{run}/reconcile")
    lab.work()
    assert lab.select(run)["excluded"][0]["reason"].endswith("(job 1 was cancelled)")


def test_the_migrations_match_the_models(lab):
    with lab.store.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_newer_database_is_refused(lab):
    with lab.store.transaction() as db:
        db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer histopick"):
        lab.store.open()


def test_claims_are_fair_among_teams(lab, run, sign_in):
    for epoch in (3, 4):
        lab.upload(run, epoch)
    late = sign_in("colon", "writer")
    late.add_dataset("crc")
    late.set_suite(late_run := late.add_run())
    for epoch in (1, 2):
        late.upload(late_run, epoch)

    def finish(claim):
        with lab.store.transaction() as db:
            job_queue.finish(job_queue.held(db, claim), 0)
        return claim.job_id

    assert [finish(lab.claim()), finish(lab.claim())] == [1, 5], "one worker takes turns"
    assert lab.claim().job_id == 2
    assert finish(lab.claim()) == 6, "a team with nothing running comes first"
    with lab.store.transaction() as db:
        assert job_queue.claim(db, lab.store.settings, ["gpu", "train"]) is None
