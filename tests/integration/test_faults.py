"""A home that is read-only, full or left in a mess, and input that is odd or too large."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import histopick
from histopick.schemas.selections import TableOptions
from histopick.tables.reading import read_table
from histopick.tables.writing import to_csv
from tests.processes import finish, start, until
from tools.fixtures import miniatures as small
from validation.simulation import as_table


@contextmanager
def mounted(folder, *how):
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", *map(str, how), folder], capture_output=True).returncode:
        pytest.skip("cannot mount here")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def used_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("used")
    flags = [
        "--run=a",
        "--branch=teacher",
        f"--benchmark=crc={small.write_class_folders(folder / 'tiles')}",
    ]
    finish(
        start(
            "evaluate", small.write_dino_run(folder / "run", [1, 2]), *flags, home=folder / "home"
        )
    )
    return folder / "home"


def test_a_read_only_home_is_read(used_home, tmp_path):
    with mounted(tmp_path / "theirs", "--bind", "-o", "ro", used_home) as home:
        for command in (["select", "a"], ["compare", "a"], ["metrics", "export", "a"]):
            assert "crc_f1" in finish(start(*command, home=home))[0]
        finish(start("report", "a", "-o", tmp_path / "a.html", home=home))
        finish(start("export", "a", "--epoch", 2, "-o", tmp_path / "out", home=home))
        assert "is read-only, so nothing" in finish(start("run", "delete", "a", home=home), 2)[1]
    small.assert_same(
        histopick.encoders.load(tmp_path / "out")(small.IMAGES), small.timm_vit(1002)(small.IMAGES)
    )


def test_a_restore_that_cannot_write_says_so_and_can_be_repeated(used_home, home):
    with mounted(home / "blobs/1", "-t", "tmpfs", "-o", "ro", "tmpfs"):
        refusal = finish(start("admin", "restore", used_home), 1)[1]
    assert ("Read-only file system" in refusal, "damaged" in refusal) == (True, False)
    assert "Restored 1 run" in finish(start("admin", "restore", used_home))[0]


@pytest.mark.parametrize("kilobytes", [4, 200, 7500, 9500])
def test_a_full_disk_is_one_line(tmp_path, checkpoints, tiles, kilobytes):
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", f"size={kilobytes}k", "tmpfs") as disk:
        out, err = finish(start("evaluate", checkpoints, f"--benchmark=crc={tiles}", home=disk), 1)
    assert (err.count("No space left"), err.count("Error: "), "None" in out + err) == (
        1,
        1,
        False,
    ), err


def test_what_a_killed_writer_left_is_collected(cli, client):
    old, new = (client.api.home / f"blobs/1/{name}/.x.partial" for name in ("aa", "bb"))
    for file in (old, new):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(1000))
    os.utime(old, (0, 0))
    assert cli("admin", "collect", "--json").json["bytes"] == 1000
    assert (old.exists(), new.exists()) == (False, True)


def test_a_refused_import_leaves_no_run(cli, client, tmp_path):
    (tmp_path / "t.csv").write_text("epoch,loss [other],crc_f1\n1,2,0.5\n")
    cli("metrics", "import", "refused", tmp_path / "t.csv", status=2)
    assert client.api.own_run("refused") is None


NAMES = st.sampled_from(
    ["=a_f1", "'=b", "-", "@x", "step", "run", "seed", "value", "metric", "split", "file"]
)
NAMES |= st.sampled_from(["a - crc_f1", "b - crc_f1", "x [other]", "f1__MIN", "7", 'a,"b";c', "'"])
NAMES |= st.text("ab1 '=+-@,;|[]{}_é", min_size=1).map(str.strip).filter(bool)


@given(names=st.lists(NAMES, min_size=1, max_size=5, unique=True))
def test_an_exported_table_reads_back_whatever_its_names(tmp_path_factory, names):
    table = as_table({"epoch": np.array([1, 2])} | {name: np.array([0.25, 0.5]) for name in names})
    (file := tmp_path_factory.getbasetemp() / "exported.csv").write_text(to_csv(table))
    back = read_table(file, TableOptions())
    assert (back.to_columns(), back.roles()) == (table.to_columns(), table.roles())


def test_input_past_a_limit_is_refused_before_torch_and_without_pillows_words(
    home, checkpoints, tiles
):
    file, limit = checkpoints / "checkpoint0000.pth", {"HISTOPICK_MAX_CHECKPOINT_BYTES": "1000"}
    for words in (
        ["evaluate", file, f"--benchmark=a={tiles}"],
        ["inspect", file],
        ["embed", file, tiles, "-o", home / "a.npz"],
    ):
        command = [sys.executable, "-X", "importtime", "-m", "histopick_cli", *words]
        done = subprocess.run(command, env=os.environ | limit, capture_output=True, text=True)
        assert ("is over the limit" in done.stderr, " torch\n" in done.stderr) == (True, False), (
            words
        )
    Image.new("1", (10_000, 10_000)).save(tiles / "fat/large.png")
    refusal = finish(
        start("dataset", "add", "large", tiles, prefix=["env"], max_image_pixels=10**6), 2
    )[1]
    assert ("over the limit" in refusal, "Bomb" in refusal) == (True, False)


def test_a_newline_in_a_name_hides_no_checkpoint(cli, checkpoints, tiles):
    (checkpoints / "checkpoint0004.pth").rename(checkpoints / "check\npoint0004.pth")
    found = cli("evaluate", checkpoints, f"--benchmark=crc={tiles}", "--json").json
    assert found["table"]["epoch"] == [1, 5, 9]


def test_errors_use_the_users_own_names(cli, client, checkpoints, tiles):
    client.run("up")
    assert "Team nobody shares no run named up" in cli("run", "show", "nobody/up", status=2).err

    def delete():
        run = until(lambda: (found := client.api.own_run("doomed")) and found.jobs_left and found)
        client.api.http.send("DELETE", f"/runs/{run.id}")

    (deleting := threading.Thread(target=delete)).start()
    flags = ["--run=doomed", f"--benchmark=crc={tiles}", "--branch=teacher"]
    error = cli("evaluate", checkpoints, *flags, status=2).err
    deleting.join()
    assert error.endswith("Error: Run doomed has been deleted, or is no longer shared.\n")
