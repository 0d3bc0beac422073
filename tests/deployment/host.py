"""A deployment's containers as processes. Only their addresses and folders are changed."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2

from tests.deployment.definitions import ROOT, program
from tests.processes import until
from tools.servers import free_port, running_servers

# The very words of `make up`.
FIRST_TOKEN = re.search(r"histopick (admin token .*)", (ROOT / "Makefile").read_text())[1].split()
SERVICES = ("registry", "selection", "dashboard")


class Host:
    def __init__(self, deployment, servers, folder, api_programs, cleanup):
        self.containers, self.servers, self.folder = deployment.containers, servers, folder
        self._api_programs, self._cleanup, self._count = api_programs, cleanup, 0
        self._ports = {name: free_port() for name in (*SERVICES, "proxy")}
        self.url = f"http://127.0.0.1:{self._ports['proxy']}"
        self._addresses = {f"{name}:8000": self._ports[name] for name in SERVICES} | {
            "postgres:5432": servers.ports["postgres"],
            "postgres.histopick.svc:5432": servers.ports["postgres"],
            "redis:6379": servers.ports["redis"],
            "minio:9000": servers.ports["minio"],
        }
        (folder / "Caddyfile").write_text(
            self.local(deployment.caddyfile).replace(
                ":8000 {", f":{self._ports['proxy']} {{\nbind 127.0.0.1"
            )
        )

    def local(self, text):
        text = text.replace("https://s3.example.org", "http://minio:9000")
        for address, port in self._addresses.items():
            text = text.replace(address, f"127.0.0.1:{port}")
        return text

    def start(self, name, command=None, programs=None, **changes):
        container, self._count = self.containers[name], self._count + 1
        (root := self.folder / f"{name}-{self._count}").mkdir()
        (root / "tmp").mkdir()

        def inside(text):
            text = re.sub(r"(?<![\w/])/tmp\b", str(root / "tmp"), self.local(text))
            text = re.sub(r"^/backup$", str(self.folder / "backup"), text)
            text = re.sub(r"(^|(?<=127.0.0.1:))8000\b", str(self._ports.get(name)), text)
            return text.replace("0.0.0.0", "127.0.0.1")

        is_api = "histopick-api" in container.image
        programs = programs or (self._api_programs if is_api else Path(sys.executable).parent)
        variables = {
            "PATH": f"{programs}:{os.defpath}",
            "HOME": str(root / "tmp"),
            "OMP_NUM_THREADS": "1",
        }
        variables |= {"HISTOPICK_HOME": str(root / "data"), "CUDA_VISIBLE_DEVICES": ""}
        variables |= {key: inside(value) for key, value in container.environment.items()} | changes
        arguments = ["histopick", *map(inside, command or container.command)]
        process = self._spawn(arguments, variables, root / "log")
        process.passes_probes = lambda: all(
            _passes(inside(probe) if isinstance(probe, str) else [*map(inside, probe)], variables)
            for probe in container.probes
        )
        return process

    def run(self, name, command=None, status=0, **changes):
        process = self.start(name, command, **changes)
        assert process.wait(timeout=120) == status, process.log.read_text()
        return process.log.read_text()

    def until_healthy(self, *processes):
        for process in processes:
            until(lambda p=process: p.poll() is not None or p.passes_probes())
            assert process.poll() is None, process.log.read_text()

    def start_proxy(self):
        command = [program("caddy"), "run", "--config", self.folder / "Caddyfile"]
        variables = {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
        proxy = self._spawn(command, variables, self.folder / "proxy.log")
        proxy.passes_probes = lambda: _passes(f"{self.url}/readyz", {})
        self.until_healthy(proxy)

    def _spawn(self, command, variables, log):
        with log.open("w") as file:
            process = subprocess.Popen(
                command, env=variables, stdout=file, stderr=file, cwd=log.parent
            )
        process.log = log
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process


def _passes(probe, variables):
    if isinstance(probe, list):
        return subprocess.run(probe, env=variables, capture_output=True).returncode == 0
    with suppress(httpx2.TransportError):
        return httpx2.get(probe, trust_env=False).is_success
    return False


@contextmanager
def hosting(deployment, stores, folder, api_programs):
    """The stores get the passwords that their own containers in `stores` are given."""
    postgres, redis, minio = (stores.containers[name] for name in ("postgres", "redis", "minio"))
    assert (
        postgres.environment["POSTGRES_USER"] == minio.environment["MINIO_ROOT_USER"] == "histopick"
    )
    passwords = {
        "postgres": postgres.environment["POSTGRES_PASSWORD"],
        "redis": redis.command[redis.command.index("--requirepass") + 1],
        "minio": minio.environment["MINIO_ROOT_PASSWORD"],
    }
    with running_servers(passwords) as servers, ExitStack() as cleanup:
        servers.sql(f"CREATE DATABASE {postgres.environment['POSTGRES_DB']}")
        yield Host(deployment, servers, folder, api_programs, cleanup)
