import hashlib
from functools import partial

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import select

from histopick._utils.reporting import Reporter
from histopick.errors import ConflictError, InputError
from histopick_local import create_app
from histopick_store import access, backup
from histopick_store.backup import TABLES, back_up, restore, snapshots_in
from histopick_store.blobs import key_of
from histopick_store.gc import discard
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from tests.api.conftest import Lab


@pytest.fixture
def other(servers, tmp_path):
    """A second platform, which is empty."""
    variables = {k.removeprefix("HISTOPICK_").lower(): v for k, v in servers.new_platform().items()}
    (store := Store(StoreSettings(home=tmp_path / "other", **variables))).migrate()
    yield store
    store.engine.dispose()


def visit(store, headers, folder):
    return Lab(
        store,
        TestClient(create_app(store, partial(access.authenticate, store)), headers=headers),
        folder,
    )


def rows(store, *but):
    with store.transaction() as db:
        return {
            table.name: db.execute(
                select(*(c for c in table.c if c.name not in but)).order_by(*table.primary_key)
            ).all()
            for table in TABLES
        }


def weights_of(lab, run, epoch):
    content = lab.call("GET", f"/runs/{run}/checkpoints/{epoch}/weights").content
    return hashlib.sha256(content).hexdigest()


def test_a_backup_in_mid_sweep_restores_whole_and_the_sweep_goes_on(lab, run, other, tmp_path):
    lab.work()
    selection, finished = lab.select(run), lab.metrics(run)
    for epoch in (3, 4):
        lab.upload(run, epoch)
    assert lab.claim()
    assert back_up(lab.store, tmp_path / "backup", Reporter()).lost == []
    before = rows(lab.store, "state", "lease", "wanted_at", "reconcile_at", "turn")

    assert restore(other, tmp_path / "backup", Reporter())[1:3] == (1, 1)
    assert rows(other, "state", "lease", "wanted_at", "reconcile_at", "turn") == before
    restored = visit(other, lab.http.headers, tmp_path)
    assert restored.call("GET", f"/selections/{selection['id']}") == selection
    assert [weights_of(restored, run, e) for e in (1, 4)] == [
        weights_of(lab, run, e) for e in (1, 4)
    ]
    restored.work()
    assert restored.metrics(run)["rankme"][:2] == finished["rankme"]
    assert None not in restored.metrics(run)["crc_f1"]
    assert restored.add_run("next") == run + 1
    with pytest.raises(ConflictError, match="lung/run"):
        restore(other, tmp_path / "backup", Reporter())

    other.blobs.objects.delete(key_of(1, digest := weights_of(restored, run, 1)))
    assert restore(other, tmp_path / "backup", Reporter(), blobs_only=True).blobs == 1
    assert weights_of(restored, run, 1) == digest
    assert back_up(other, tmp_path / "backup", Reporter()).lost == []


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_home_moves_onto_a_server_that_is_in_use(store, sign_in, other, home, tmp_path):
    def sweep(lab, name, **options):
        lab.add_dataset(name, **options)
        lab.set_suite(run := lab.add_run(name), tiles=name, benchmarks={"crc": name})
        lab.upload(run, 1)
        lab.work()
        lab.upload(run, 2)
        return run

    def member(team):
        with other.transaction() as db:
            _, secret = access.issue(db, access.team_named(db, team), "admin", "")
        return visit(other, {"Authorization": f"Bearer {secret}"}, tmp_path / team)

    owner, colon, lung = sign_in("local", "admin"), member("colon"), member("lung")
    sweep(colon, "mine", seed=1)
    run = sweep(owner, "mine")
    with pytest.raises(InputError, match="--team"):
        restore(other, home, Reporter())
    with pytest.raises(ConflictError, match="mine"):
        restore(other, home, Reporter(), "colon")
    restore(other, home, Reporter(), "lung")

    [moved] = lung.call("GET", "/runs")["items"]
    lung.work()
    owner.work()
    assert lung.metrics(moved["id"]) == owner.metrics(run) != colon.metrics(run)
    colon.refusal(404, "GET", f"/runs/{moved['id']}")
    visit(other, owner.http.headers, tmp_path).refusal(401, "GET", "/me")


def test_a_blob_that_goes_during_the_backup_is_no_loss_but_a_lost_one_is(
    lab, tmp_path, monkeypatch
):
    passing, lost, kept = (lab.put(content) for content in (b"passing", b"lost", b"kept"))
    lab.store.blobs.objects.delete(key_of(1, lost))
    copy_blobs = backup._save_blobs

    def collected_first(*arguments):
        discard(lab.store, 1, [passing])
        return copy_blobs(*arguments)

    monkeypatch.setattr(backup, "_save_blobs", collected_first)
    assert back_up(lab.store, tmp_path / "backup", Reporter()).lost == [key_of(1, lost)]
    assert [path.name for path in tmp_path.glob("backup/blobs/*/*/*")] == [kept]


def test_keep_drops_old_snapshots_and_only_their_blobs(lab, tmp_path):
    back_up(lab.store, tmp_path / "b", Reporter())
    (notes := tmp_path / "b/blobs/2024/notes/thesis.txt").parent.mkdir(parents=True)
    notes.touch()
    digests = []
    for content in (b"1", b"2", b"3"):
        digests.append(lab.put(content))
        newest = back_up(lab.store, tmp_path / "b", Reporter(), keep=2).snapshot
        discard(lab.store, 1, digests)
    assert snapshots_in(tmp_path / "b")[1:] == [newest]
    assert {path.name for path in tmp_path.glob("b/blobs/*/*/*")} == {*digests[1:], notes.name}


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_wrong_folders_and_files_are_refused(lab, run, other, home, tmp_path):
    for folder in (home, home / "blobs"):
        with pytest.raises(InputError, match="holds other files"):
            back_up(lab.store, folder, Reporter())
    back_up(lab.store, tmp_path / "backup", Reporter())
    with pytest.raises(InputError, match="before they were emptied"):
        back_up(other, tmp_path / "backup", Reporter(), keep=1)
    (text := tmp_path / "notes.db").write_text("Notes " * 100)
    (empty := tmp_path / "empty.db").touch()
    causes = {tmp_path / "none": "neither a backup", text: "not a database", empty: "no histopick"}
    for path, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            restore(other, path, Reporter())
    assert rows(other)["teams"] == []


@pytest.mark.parametrize("store", ["postgresql"], indirect=True)
def test_damaged_copies_are_renewed_or_else_named(lab, sign_in, other, tmp_path):
    sign_in("lung", "reader")  # which uses up a team's id
    colon = sign_in("colon", "admin")
    contents, folder = (b"cut short", b"flipped"), tmp_path / "backup"
    cut, flipped = (folder / "blobs" / key_of(3, colon.put(content)) for content in contents)
    back_up(lab.store, folder, Reporter())
    cut.write_bytes(b"cut")
    flipped.write_bytes(b"FLIPPED")
    back_up(lab.store, folder, Reporter())
    assert restore(other, folder, Reporter()).lost == [str(flipped)]
    restored = visit(other, colon.http.headers, tmp_path)
    assert (restored.has(cut.name), restored.has(flipped.name)) == (True, False)
    assert [team[:2] for team in rows(other)["teams"]] == [(1, "lung"), (3, "colon")]
    back_up(lab.store, folder, Reporter(), verify=True)
    assert (cut.read_bytes(), flipped.read_bytes()) == contents
