"""Three teams log checkpoints to real stores while processes are killed at random.

One API replica and one worker are spared, since only a process that lives long can show a leak.
"""

import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from minio import Minio

import histopick
from perf.footprint import anonymous_bytes, family
from tools.fixtures.miniatures import SMALL_SAMPLES, dino_checkpoint, write_class_folders
from tools.folders import scratch_home
from tools.servers import Server, free_port, running_servers
from tools.stack import Platform
from tools.targets import report

TEAMS = ("lung", "colon", "breast")
METRICS = ("rankme", "lidar", "alpha_req", "crc_f1")
EPOCHS_A_RUN, EPOCH_SECONDS, KILL_SECONDS = 20, 8, 25
CACHE_BYTES = 30 * 10**6


def train(team: int, folder: Path) -> None:
    """A training loop. It notes each epoch that `log_checkpoint` took, and resumes after it."""
    with histopick.Client() as client, (folder / "taken").open("a+", buffering=1) as taken:
        taken.seek(0)
        for number in itertools.count(len(taken.readlines())):
            name, epoch = divmod(number, EPOCHS_A_RUN)
            run, seed = client.run(f"run {name}"), 10**6 * team + 2000 * name + epoch
            if epoch == 0:
                run.set_suite(folder / "tiles", {"crc": folder / "tiles"}, config=SMALL_SAMPLES)
            torch.save(dino_checkpoint(epoch, seed), folder / "checkpoint.pth")
            run.log_checkpoint(folder / "checkpoint.pth", epoch, metrics={"extra_seed": seed})
            print(name, epoch, seed, file=taken)
            time.sleep(EPOCH_SECONDS)


class Restarted:
    """Like a container: started again whenever it has ended."""

    def __init__(self, start: Callable[[], subprocess.Popen]) -> None:
        self._start, self.process = start, start()

    def revive(self) -> None:
        if self.process.poll() is not None:
            self.process = self._start()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def kill_child(self) -> None:
        with suppress(ProcessLookupError):
            for pid in family(self.process.pid)[1:]:
                os.kill(pid, signal.SIGKILL)


def crash(server: Server) -> None:
    for pid in family(server.process.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    server.process.wait()
    time.sleep(3)
    server.start()


class Soak:
    def __init__(self, platform: Platform, folder: Path) -> None:
        self.platform, self.folders = platform, [folder / team for team in TEAMS]
        self.tokens = [platform.admin("token", "--team", t, "--role", "writer") for t in TEAMS]
        self.spared = {"API": platform.start_api(), "worker": platform.start("worker")}
        self.api = Restarted(partial(platform.start, "serve", "--port", port := free_port()))
        self.urls = [platform.url, *[f"http://127.0.0.1:{port}"] * 2]
        self.worker = Restarted(partial(platform.start, "worker"))
        for team, own in enumerate(self.folders):
            write_class_folders(own / "tiles", seed=team)
        self.loops = [Restarted(partial(self._start_loop, team)) for team in range(len(TEAMS))]
        self.kills, self.samples = Counter(), []

    def _start_loop(self, team: int) -> subprocess.Popen:
        command = [sys.executable, "-m", "perf.soak", "train", team, self.folders[team]]
        with (self.folders[team] / "log").open("a") as log:
            return subprocess.Popen(
                [*map(str, command)], env=os.environ | self._login(team), stderr=log
            )

    def _login(self, team: int) -> dict[str, str]:
        return {
            "HISTOPICK_URL": self.urls[team],
            "HISTOPICK_TOKEN": self.tokens[team],
            "HISTOPICK_HOME": str(self.folders[team] / "home"),
        }

    def sql(self, statement: str) -> list[tuple]:
        return self.platform.servers.sql(statement, self.platform.variables["HISTOPICK_S3_BUCKET"])

    def run(self, minutes: float) -> None:
        servers, chance = self.platform.servers, random.Random(0)
        victims = {
            "API": self.api.kill,
            "worker": self.worker.kill,
            "worker's child": self.worker.kill_child,
            "training loop": lambda: chance.choice(self.loops).kill(),
            **{
                name: partial(crash, getattr(servers, name))
                for name in ("postgres", "redis", "minio")
            },
        }
        end = time.monotonic() + 60 * minutes
        while time.monotonic() < end:
            for _ in range(chance.randint(1, 2 * KILL_SECONDS)):
                time.sleep(1)
                for each in (self.api, self.worker, *self.loops):
                    each.revive()
            self.samples.append(self._sample())
            victims[name := chance.choice([*victims])]()
            self.kills[name] += 1
        for loop in self.loops:
            loop.kill()

    def _sample(self) -> dict[str, float]:
        [(connections,)] = self.sql(
            "SELECT count(*) FROM pg_stat_activity WHERE usename IS NOT NULL"
        )
        sample = {"Database connections": connections}
        for name, process in self.spared.items():
            assert process.poll() is None, process.log.read_text()
            pids = family(process.pid)
            sample[f"The {name}'s memory in MB"] = sum(map(anonymous_bytes, pids)) / 1e6
            for kind, entries in (("files and sockets", "fd"), ("threads", "task")):
                sample[f"The {name}'s {kind}"] = sum(
                    len(list(Path(f"/proc/{pid}/{entries}").glob("*"))) for pid in pids
                )
        return sample

    def lost_epochs(self) -> list[bool]:
        self.api.revive()
        time.sleep(10)
        lost = []
        for team, folder in enumerate(self.folders):
            os.environ |= self._login(team)
            taken = [tuple(map(int, line.split())) for line in (folder / "taken").open()]
            with histopick.Client() as client:
                for name, epochs in itertools.groupby(taken, key=lambda line: line[0]):
                    (run := client.run(f"run {name}", create=False)).wait(timeout=600)
                    table = run.metrics()
                    whole = {
                        (name, epoch, seed)
                        for epoch, seed, *scores in zip(
                            *(table[c] for c in ("epoch", "extra_seed", *METRICS)), strict=True
                        )
                        if None not in scores
                    }
                    lost += [line not in whole for line in epochs]
        return lost

    def stray_files(self) -> int:
        variables = self.platform.variables
        bucket = Minio(
            endpoint=variables["HISTOPICK_S3_ENDPOINT"].removeprefix("http://"),
            access_key=variables["HISTOPICK_S3_ACCESS_KEY"],
            secret_key=variables["HISTOPICK_S3_SECRET_KEY"],
            secure=False,
        ).list_objects(bucket_name=variables["HISTOPICK_S3_BUCKET"], recursive=True)
        known = {digest for (digest,) in self.sql("SELECT digest FROM blobs")}
        stray = [each.object_name for each in bucket if each.object_name[-64:] not in known]
        for process in self.spared.values():
            stray += process.log.parent.rglob("*.partial")
        for folder in self.folders:
            stray += folder.glob("home/spool/*/[0-9r]*")
        return len(stray)


def errors_logged(folder: Path) -> Counter[str]:
    lines = (line for log in folder.glob("*/log") for line in log.open())
    errors = (json.loads(line) for line in lines if '"level": "error"' in line)
    return Counter(f"{e['message'][:80]} {e.get('exception', '')[-200:]}" for e in errors)


def main(minutes: float) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    settings = {"lease_seconds": 20, "poll_seconds": 5, "cache_bytes": CACHE_BYTES}
    with (
        scratch_home() as folder,
        running_servers() as servers,
        Platform(servers, folder, **settings) as platform,
    ):
        soak = Soak(platform, folder)
        try:
            soak.run(minutes)
        finally:
            for loop in soak.loops:
                loop.kill()
        lost = soak.lost_epochs()
        print(f"    ({soak.kills.total()} kills: {dict(soak.kills)})")
        jobs = soak.sql("SELECT state, losses, count(*) FROM jobs GROUP BY 1, 2 ORDER BY 1, 2")
        print(f"    (jobs by state and tries lost: {jobs})")
        report(f"Epochs that lack a score, of {len(lost):,}", [sum(lost)], "", at_most=0)
        report(
            "Stray objects, partial files and spooled epochs", [soak.stray_files()], "", at_most=0
        )
        cache = soak.spared["worker"].log.parent / "cache"
        cached = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
        report("The worker's cache, over its limit", [cached / CACHE_BYTES], at_most=1.5)
        for error, count in errors_logged(folder).most_common():
            print(f"    (logged {count} times: {error})")
        quarter = len(soak.samples) // 4
        for name in soak.samples[0]:
            early, late = (
                statistics.median(sample[name] for sample in part)
                for part in (soak.samples[quarter : 2 * quarter], soak.samples[-quarter:])
            )
            print(f"    ({late:.0f} and {early:.0f})")
            report(
                f"{name}, the last quarter over the second",
                [late / early],
                at_most=1.1 if "memory" in name else 1.25,
            )


if __name__ == "__main__":
    if sys.argv[1] == "train":
        train(int(sys.argv[2]), Path(sys.argv[3]))
    else:
        main(float(sys.argv[1]))
