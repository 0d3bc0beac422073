import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from histopick._utils.environment import limits
from tests import forking
from tools.browser import chromium
from tools.servers import missing_programs, running_servers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Test processes run side by side, and spinning thread pools would starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts a background job with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

REAL_DATA = Path(os.environ.get("HISTOPICK_TEST_DATA", Path(__file__).parents[2] / "shared/data"))


def pytest_addoption(parser):
    parser.addoption("--images", action="store_true", help="see `make test-images`")


def pytest_collection_modifyitems(items):
    """The quick files go last, so that no test process is left waiting for a slow one."""
    items.sort(key=lambda item: item.path.parent.name in ("stored_data", "torch", "unit"))


@pytest.fixture(scope="session", autouse=True)
def _no_settings_from_outside(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("HISTOPICK_")]:
            patch.delenv(name)
        patch.setenv("HISTOPICK_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HISTOPICK_DEFAULT_POOL", "cpu")
        forking.install()
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOPICK_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip(f"no real data at {REAL_DATA}; set HISTOPICK_TEST_DATA")
    return REAL_DATA.resolve()


@pytest.fixture(scope="session")
def servers():
    if missing_programs() and not os.environ.get("CI"):
        pytest.skip(f"{', '.join(missing_programs())} not found; see `make servers`")
    with running_servers() as servers:
        yield servers


@pytest.fixture
def set_limit(monkeypatch):
    def set_limit(name, value):
        monkeypatch.setenv(f"HISTOPICK_{name.upper()}", str(value))
        limits.cache_clear()

    yield set_limit
    limits.cache_clear()


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("chromium is not on the PATH")
    with chromium() as browser:
        yield browser
