"""A deployment's containers, on one machine. Only their addresses are changed."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx2

from tests.deployment.definitions import ROOT, program
from tests.processes import until
from tools.servers import free_port, running_servers

# The very words of `make up`.
FIRST_TOKEN = re.search(r"histopick (admin token .*)", (ROOT / "Makefile").read_text())[1].split()
SERVICES = ("registry", "selection", "dashboard")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Host:
    def __init__(self, deployment, servers, folder, runtime, cleanup):
        self.containers, self.servers, self.folder = deployment.containers, servers, folder
        self._runtime, self._cleanup, self._count = runtime, cleanup, 0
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

    def start(self, name, command=None, runtime=None, **changes):
        container, self._count = self.containers[name], self._count + 1
        (folder := self.folder / f"{name}-{self._count}").mkdir()
        runtime = runtime or self._runtime
        created = runtime.create(container, folder, self.folder / "backup", self._cleanup)

        def inside(text):
            text = re.sub(
                r"(^|(?<=127.0.0.1:))8000\b", str(self._ports.get(name)), self.local(text)
            )
            return created.moved(text.replace("0.0.0.0", "127.0.0.1"))

        def passes(probe):
            if isinstance(probe, str):
                return _answers(inside(probe))
            return created.popen([*map(inside, probe)], env=variables, **QUIET).wait() == 0

        variables = created.variables | container.environment
        variables = {key: v if key == "PATH" else inside(v) for key, v in variables.items()}
        variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | changes
        arguments = [*created.entrypoint, *map(inside, command or container.command)]
        process = self._spawn(created.popen, arguments, variables, folder / "log")
        process.passes_probes = lambda: all(map(passes, container.probes))
        process.file = created.file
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
        proxy = self.start_caddy(self.folder)
        proxy.passes_probes = lambda: _answers(f"{self.url}/readyz")
        self.until_healthy(proxy)

    def start_caddy(self, folder):
        command = [program("caddy"), "run", "--config", folder / "Caddyfile"]
        variables = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        return self._spawn(subprocess.Popen, command, variables, folder / "proxy.log")

    def _spawn(self, popen, command, variables, log):
        with log.open("w") as file:
            process = popen(command, env=variables, stdout=file, stderr=file, cwd=log.parent)
        process.log = log
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process


def _answers(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(url, trust_env=False).is_success
    return False


@contextmanager
def hosting(deployment, stores, folder, runtime):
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
        yield Host(deployment, servers, folder, runtime, cleanup)
