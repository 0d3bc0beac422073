"""Where the stores' client libraries, left to their defaults, would surprise."""

import io
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from sqlalchemy import text

from histopick.checkpoints.discovery import find_checkpoints
from histopick.errors import InputError, UnavailableError
from histopick_store.blobs.s3 import Bucket
from histopick_store.broker import celery_app
from histopick_store.settings import StoreSettings
from histopick_store.store import Store

KEYS = {"s3_access_key": "key", "s3_secret_key": "secret", "s3_region": "eu-west-1"}


def test_the_broker_is_ours_and_its_certificate_is_checked(monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "redis://another.invalid/0")
    app = celery_app(StoreSettings(broker_url="rediss://ours.invalid/0"))
    for connection in (app.connection_for_read(), app.connection_for_write()):
        assert connection.hostname == "ours.invalid"
        assert connection.ssl == {"ssl_cert_reqs": ssl.CERT_REQUIRED}


def test_a_store_that_asks_to_slow_down_is_asked_again():
    """MinIO cannot be made to, so this stands in for Amazon's."""
    statuses, bodies = [503, 503, 200], []

    class Busy(BaseHTTPRequestHandler):
        def do_PUT(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(statuses.pop(0))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            settings = StoreSettings(s3_endpoint=f"http://127.0.0.1:{server.server_port}", **KEYS)
            Bucket(settings).write("key", io.BytesIO(b"tiles"), 5)
        finally:
            server.shutdown()
    assert bodies == [b"tiles"] * 3


def test_a_name_that_no_bucket_can_have_is_named():
    with pytest.raises(InputError, match="HISTOPICK_S3_BUCKET"):
        Bucket(StoreSettings(s3_endpoint="http://store.invalid", s3_bucket="My Bucket", **KEYS))


def test_the_database_urls_own_options_hold_and_a_missing_right_is_named(servers, home):
    servers.sql("CREATE ROLE guest")
    url = servers.new_platform()["HISTOPICK_DATABASE_URL"] + "?options=-c%20role%3Dguest"
    store = Store(StoreSettings(database_url=url))
    with store.transaction() as db:
        assert db.scalar(text("SHOW statement_timeout")) == "30s"
    with pytest.raises(UnavailableError, match="denies its user a right"):
        store.migrate()
    store.engine.dispose()


def test_an_old_sqlite_is_named(home, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    with pytest.raises(UnavailableError, match=r"needs 3\.35"):
        Store(StoreSettings())


@pytest.mark.parametrize("error", [RuntimeError(), OSError("No space left\non device")])
def test_any_failed_download_is_a_message(monkeypatch, error):
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match=r"downloaded \((RuntimeError|No space left)\)"):
        find_checkpoints(["hf:owner/name"])
