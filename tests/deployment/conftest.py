import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest

from tests.deployment.definitions import ROOT, from_compose, from_overlay, program
from tests.deployment.host import FIRST_TOKEN, SERVICES, hosting
from tests.deployment.installing import installed


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def api_programs(wheel, tmp_path_factory):
    """The `bin` of an environment like the API image's: its libraries, and the wheel."""
    libraries = ROOT / ".venv/api"
    if not (libraries.exists() or os.environ.get("CI")):
        pytest.skip("no environment of the API image; see `make test`")
    assert not list(libraries.glob("lib/*/site-packages/torch"))
    return installed(wheel, libraries, tmp_path_factory.mktemp("api"))


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, api_programs):
    """Brings each deployment up when it is first asked for."""
    program("postgres")
    with ExitStack() as cleanup:

        @cache
        def bring_up(name):
            deployment = from_compose() if name == "compose" else from_overlay(name)
            stores = deployment if "postgres" in deployment.containers else from_overlay("small")
            host = cleanup.enter_context(
                hosting(deployment, stores, tmp_path_factory.mktemp(name), api_programs)
            )
            assert "histopick admin migrate" in host.run("registry", status=2)
            host.run("migrate")
            host.services = [host.start(service) for service in SERVICES]
            host.token = host.run("registry", FIRST_TOKEN).strip()
            host.until_healthy(*host.services)
            host.start_proxy()
            return host

        yield bring_up
