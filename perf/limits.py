"""Each stated limit, just below it and far above, under a cap on memory and time."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import openpyxl
import pyarrow.parquet
import torch
from PIL import Image

from histopick._utils.environment import limits
from tools.fixtures.miniatures import timm_vit, write_tile
from tools.folders import scratch_home
from tools.servers import free_port
from tools.stack import HISTOPICK
from tools.targets import report

CAP_BYTES, CAP_SECONDS = 4 * 10**9, 600
JUST_BELOW = 0.99


def capped() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))


def attempt(title: str, expected: int, work: Callable[[], int]) -> None:
    started = time.monotonic()
    status = work()
    assert status == expected, f"{title}: status {status}"
    report(
        title,
        [time.monotonic() - started],
        " s",
        at_most=CAP_SECONDS if expected in (0, 200) else 15,
    )


def command(title: str, expected: int, *arguments: object) -> None:
    def work() -> int:
        done = subprocess.run(
            [*HISTOPICK, *map(str, arguments)],
            preexec_fn=capped,
            capture_output=True,
            text=True,
            timeout=CAP_SECONDS,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode

    attempt(title, expected, work)


def sparse(path: Path, size: int) -> Path:
    with path.open("wb") as file:
        file.truncate(size)
    return path


def tables(folder: Path) -> None:
    row = "{:08}" + ",0.123456789012345" * 9 + "\n"
    with (table := folder / "table.csv").open("w") as file:
        file.write("epoch,rankme,lidar,alpha_req,a_f1,b_f1,c_f1,d_aji,e_aji,f_aji\n")
        file.writelines(
            map(row.format, range(int(JUST_BELOW * limits().max_table_bytes / len(row.format(0)))))
        )
    command("A table just below", 0, "select", table)
    command("A table 100 times over", 2, "select", sparse(table, 100 * limits().max_table_bytes))
    book = openpyxl.Workbook()
    book.active.append(["epoch", "rankme", "a_f1"])
    book.active["XFD1048576"] = 1
    book.save(folder / "corners.xlsx")
    command("A small spreadsheet that spans 17 billion cells", 2, "select", folder / "corners.xlsx")


def parquet(folder: Path) -> None:
    """Read 200 MB of scores, in a long table and in a wide one."""
    reading = (
        "import sys; from histopick.schemas.selections import TableOptions; "
        "from histopick.tables.reading import read_table; read_table(sys.argv[1], TableOptions()); "
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    random = np.random.default_rng(0)
    for columns in (9, 1000):
        rows = int(JUST_BELOW * limits().max_table_bytes / 8 / (columns + 1))
        scores = {f"b{n}_f1": random.random(rows) for n in range(columns)}
        table = pyarrow.table({"epoch": np.arange(rows), **scores})
        pyarrow.parquet.write_table(table, path := folder / "t.parquet", use_dictionary=False)
        peak = 1024 * int(subprocess.check_output([sys.executable, "-c", reading, path]))
        title = f"Memory to read Parquet of {columns} scores, over the limit on its size"
        report(title, [peak / limits().max_table_bytes], "×", at_most=5)


def images(folder: Path) -> None:
    for title, status, factor in (("just below", 0, JUST_BELOW), ("10 times over", 2, 10)):
        side = int((factor * limits().max_image_pixels) ** 0.5)
        first = write_tile(folder / title / "0.png")
        Image.new("RGB" if factor < 1 else "1", (side, side)).save(first, compress_level=1)
        for number in range(1, 8):
            first.with_stem(str(number)).hardlink_to(first)
        command(f"Eight images {title}", status, "dataset", "add", title, first.parent)


def checkpoints(folder: Path) -> None:
    """At a limit of 1 GB, since reading takes as much memory as the file."""
    os.environ["HISTOPICK_MAX_CHECKPOINT_BYTES"] = str(limit := 10**9)
    tiles, output = write_tile(folder / "tiles/0.png").parent, ["-o", folder / "f.npz"]
    state = {"model": timm_vit().state_dict(), "optimizer": torch.zeros(int(0.98 * limit / 4))}
    torch.save(state, file := folder / "model.pth")
    command("A checkpoint just below", 0, "embed", file, tiles, *output)
    command("A checkpoint 100 times over", 2, "embed", sparse(file, 100 * limit), tiles, *output)


def requests() -> None:
    server = subprocess.Popen(
        [*HISTOPICK, "serve", "--port", str(port := free_port())],
        preexec_fn=capped,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    try:
        token = server.stdout.readline().strip().rpartition("=")[2]
        http = httpx2.Client(
            base_url=f"http://127.0.0.1:{port}/v1",
            timeout=CAP_SECONDS,
            trust_env=False,
            headers={"Content-Type": "application/json", "Authorization": f"Bearer {token}"},
        )
        longest = limits().max_name_characters
        assert http.post("/runs", json={"name": "n" * longest}).status_code == 201
        attempt(
            "A name 10,000 times over",
            422,
            lambda: http.post("/runs", json={"name": "n" * longest * 10**4}).status_code,
        )
        rows = int(JUST_BELOW * limits().max_json_bytes / (7 + 9 * 20))
        columns = {f"m{n}_f1": [0.1234567890123456] * rows for n in range(9)}
        body = json.dumps({"epochs": list(range(rows)), "columns": columns}).encode()
        attempt(
            "A request just below",
            200,
            lambda: http.post("/runs/1/metrics", content=body).status_code,
        )
        attempt(
            "A request 100 times over",
            413,
            lambda: http.post("/runs/1/metrics", content=iter([body] * 100)).status_code,
        )
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    with scratch_home() as folder:
        parts = {
            "tables": partial(tables, folder),
            "parquet": partial(parquet, folder),
            "images": partial(images, folder),
            "checkpoints": partial(checkpoints, folder),
            "requests": requests,
        }
        for name in sys.argv[1:] or parts:
            parts[name]()
