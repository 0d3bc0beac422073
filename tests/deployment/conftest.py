import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from tests.deployment.definitions import (
    ROOT,
    dependencies,
    from_compose,
    from_overlay,
    listed,
    program,
)
from tests.deployment.host import FIRST_TOKEN, SERVICES, hosting
from tests.deployment.installing import installed
from tests.deployment.runtimes import Built, Installed


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def runtime(request, tmp_path_factory):
    """The built images with `--images`. Else the wheel, beside only each image's libraries."""
    if request.config.getoption("images"):
        return Built("latest", {})
    libraries, wheel = ROOT / ".venv/api", request.getfixturevalue("wheel")
    if not (libraries.exists() or os.environ.get("CI")):
        pytest.skip("no environment of the API image; see `make test`")
    assert not list(libraries.glob("lib/*/site-packages/torch"))
    unwanted = dependencies() - listed("worker-requirements.txt") - {"safetensors"}  # timm's
    return Installed(
        installed(wheel, libraries, tmp_path_factory.mktemp("api")),
        installed(wheel, Path(sys.prefix), tmp_path_factory.mktemp("worker"), unwanted),
    )


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, runtime):
    """Brings each deployment up when it is first asked for."""
    program("postgres")
    with ExitStack() as cleanup:

        @cache
        def bring_up(name):
            deployment = from_compose() if name == "compose" else from_overlay(name)
            stores = deployment if "postgres" in deployment.containers else from_overlay("small")
            host = cleanup.enter_context(
                hosting(deployment, stores, tmp_path_factory.mktemp(name), runtime)
            )
            assert "histopick admin migrate" in host.run("registry", status=2)
            host.run("migrate")
            host.services = [host.start(service) for service in SERVICES]
            host.token = host.run("registry", FIRST_TOKEN).strip()
            host.until_healthy(*host.services)
            host.start_proxy()
            return host

        yield bring_up
