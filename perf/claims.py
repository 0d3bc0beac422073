"""Claims by 50 workers on jobs that only wait, with a long queue and with a short one."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import func, insert, select, text

from histopick_store import access, job_queue
from histopick_store.models import Job
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from histopick_worker.supervisor import Reply, end_attempt
from perf.timing import seconds
from tools.folders import scratch_home
from tools.servers import Servers, running_servers
from tools.targets import report

WORKERS, TEAMS, ROUNDS, JOBS_EACH = 50, 3, 5, 6
JOB = {"kind": "miso", "title": "Waiting", "pool": "gpu", "spec": {}, "work": 1}


class Cluster:
    """Each job that ends queues another, so the queue keeps its length."""

    def __init__(self, servers: Servers, queued: int) -> None:
        self.settings = StoreSettings(database_url=servers.new_platform()["HISTOPICK_DATABASE_URL"])
        self.store, self.claimed = Store(self.settings), []
        self.store.migrate()
        with self.store.transaction() as db:
            teams = [access.team_named(db, f"team {number}") for number in range(TEAMS)]
            db.execute(insert(Job), [JOB | {"team_id": teams[n % TEAMS]} for n in range(queued)])
            db.execute(text("ANALYZE"))

    def median_claim(self, job_seconds: float) -> float:
        with ThreadPoolExecutor(WORKERS) as workers:
            times = workers.map(self._work, [job_seconds] * WORKERS)
            return statistics.median(each for own in times for each in own)

    def _work(self, job_seconds: float) -> list[float]:
        store, times = Store(self.settings), []  # a connection of its own, as a worker has
        store.check_database()
        time.sleep(random.uniform(0, job_seconds))
        for _ in range(JOBS_EACH):
            started = time.perf_counter()
            with store.transaction() as db:
                claim = job_queue.claim(db, self.settings, ["gpu"])
            times.append(time.perf_counter() - started)
            self.claimed.append(claim.job_id)
            time.sleep(random.uniform(0, 2 * job_seconds))
            with store.transaction() as db:
                job = end_attempt(db, self.settings, claim, Reply())
                db.add(Job(**JOB, team_id=job.team_id))
        store.engine.dispose()
        return times

    def repeats(self) -> int:
        with self.store.transaction() as db:
            again = db.scalar(select(func.count()).where(Job.attempt > 1))
        return again + len(self.claimed) - len(set(self.claimed))


def main() -> None:
    with scratch_home(), running_servers() as servers:
        long, short = Cluster(servers, 10_000), Cluster(servers, 100)
        times = [(long.median_claim(1), short.median_claim(1)) for _ in range(ROUNDS)]
        medians = [1000 * statistics.median(column) for column in zip(*times, strict=True)]
        print(f"    ({medians[0]:.3g} ms and {medians[1]:.3g} ms)")
        report("A claim with 10,000 jobs queued, over 100", [a / b for a, b in times], at_most=2)
        rates = [WORKERS * JOBS_EACH / seconds(lambda: long.median_claim(0)) for _ in range(3)]
        print(f"Jobs of no length claimed and ended: {statistics.median(rates):.0f} a second")
        report("Jobs that ran twice", [long.repeats() + short.repeats()], "", at_most=0)


if __name__ == "__main__":
    main()
