import httpx2
import pytest

import histopick
from tests.processes import until
from tools.fixtures.miniatures import SMALL_SAMPLES, write_class_folders, write_dino_run
from tools.stack import Platform


class SharedLab(Platform):
    """One API, a token, and no worker yet."""

    def __init__(self, servers, folder):
        super().__init__(servers, folder, lease_seconds=6, poll_seconds=2, request_seconds=8)
        self.token = self.admin("token", "--team", "lung", "--role", "admin")
        self.api = self.start_api()
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx2.Client(base_url=self.url, headers=headers, trust_env=False, timeout=60)

    def sql(self, statement):
        return self.servers.sql(statement, self.variables["HISTOPICK_S3_BUCKET"])

    def client(self):
        return histopick.Client(self.url, self.token)

    def start_worker(self, *arguments):
        worker = self.start("worker", *arguments)
        until(lambda: "Worker started" in worker.log.read_text())
        return worker


@pytest.fixture(scope="module")
def platform(servers, tmp_path_factory):
    with SharedLab(servers, tmp_path_factory.mktemp("platform")) as platform, platform.http:
        yield platform


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("tiles"))


@pytest.fixture
def checkpoints(tmp_path):
    return write_dino_run(tmp_path / "checkpoints", [1, 5, 9])


@pytest.fixture
def run(platform, tiles, home, request):
    with platform.client() as client:
        run = client.run(request.node.name)
        run.set_suite(tiles, {"crc": tiles}, config=SMALL_SAMPLES)
        yield run
