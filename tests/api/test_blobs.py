import hashlib
import os
from datetime import UTC, datetime

import pytest
from sqlalchemy import func, select, update

from histopick import HistopickError
from histopick_store.blobs import key_of
from histopick_store.blobs.cache import Cache
from histopick_store.gc import collect
from histopick_store.models import Blob, Result


def sha(content):
    return hashlib.sha256(content).hexdigest()


def age_blobs(store):
    with store.transaction() as db:
        db.execute(update(Blob).values(wanted_at=datetime(2000, 1, 1, tzinfo=UTC)))


def test_parts_are_joined_only_under_the_right_digest(lab):
    pieces = [os.urandom(9_000_000), os.urandom(1000)]
    parts, whole = [lab.put(piece) for piece in pieces], sha(b"".join(pieces))
    assert "SHA-256" in lab.refusal(422, "POST", f"/uploads/{whole}", json={"parts": parts[::-1]})
    assert "first" in lab.refusal(422, "POST", f"/uploads/{whole}", json={"parts": [whole]})
    assert not lab.has(whole)
    with pytest.raises((HistopickError, FileNotFoundError)):
        list(lab.store.blobs.objects.read(key_of(1, whole), 0, 1))

    lab.call("POST", f"/uploads/{whole}", json={"parts": parts})
    path = f"/runs/{lab.add_run()}/checkpoints/1"
    lab.call("PUT", path, json={"weights": whole})
    response = lab.call("GET", f"{path}/weights")
    assert (sha(response.content), response.headers["etag"]) == (whole, f'"{whole}"')
    assert (
        lab.call("GET", f"{path}/weights", (206,), headers={"Range": "bytes=9000000-"}).content
        == pieces[1]
    )
    assert (
        lab.call("GET", f"{path}/weights", (206,), headers={"Range": "bytes=2-4"}).content
        == pieces[0][2:5]
    )
    lab.refusal(416, "GET", f"{path}/weights", headers={"Range": "bytes=9001000-"})


def test_collection_spares_what_is_referred_to_or_recently_wanted(lab, run):
    lab.work()
    garbage, asked_for = lab.put(b"garbage"), lab.put(b"asked for")
    assert collect(lab.store, 3600).blobs == 0
    age_blobs(lab.store)
    assert lab.has(asked_for)
    assert collect(lab.store, 3600) == (1, len(b"garbage"))
    assert not lab.has(garbage)
    with pytest.raises((HistopickError, FileNotFoundError)):
        list(lab.store.blobs.objects.read(key_of(1, garbage), 0, 1))
    lab.call("GET", f"/runs/{run}/checkpoints/1/artifacts/crc/samples.npz")
    lab.set_suite(run, branch="teacher")
    lab.work()
    assert None not in lab.metrics(run)["crc_f1"]

    lab.call("DELETE", f"/runs/{run}")
    lab.call("DELETE", "/datasets/1")
    age_blobs(lab.store)
    collect(lab.store, 3600)
    with lab.store.transaction() as db:
        assert [db.scalar(select(func.count()).select_from(table)) for table in (Blob, Result)] == [
            0,
            0,
        ]


def test_the_cache_drops_what_was_used_longest_ago(tmp_path):
    files = [tmp_path / name for name in ("blobs/a", "embeddings/1/b", "blobs/c", "memo/d")]
    for age, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(100))
        os.utime(file, (age, age))
    cache = Cache(tmp_path, max_bytes=300)
    assert cache.use(files[0])
    cache.make_room(50)
    assert [file.exists() for file in files] == [True, False, True, True]
