import json

import numpy as np

from tools.fixtures.miniatures import TINY_MISO, save_image, write_toml


def test_generate_and_run(cli, client, tmp_path, checkpoints):
    config = write_toml(tmp_path / "c.toml", miso=TINY_MISO | {"fit": 160})
    flags = ["--scenario", "evp", "--profile", "quick", "--config", config, "--json", "-o"]
    assert cli("miso", "generate", *flags, tmp_path / "images").json["images"] == 16
    assert cli("dataset", "add", "generated", tmp_path / "images", "--json").json["count"] == 16

    card = cli("miso", "run", *flags, tmp_path / "card").json
    assert card == json.loads((tmp_path / "card/report.json").read_text())
    assert list(card["maps"]) == ["ppm", "pcm", "ssm", "sam", "cam"]
    assert cli("miso", "run", *flags, tmp_path / "again").json == card
    assert [job.attempt for job in client.api.jobs()] == [1]

    save_image(tmp_path / "own/square.png", np.pad(np.full((20, 20), 255, np.uint8), 10))
    client.run("r").log_checkpoint(checkpoints / "checkpoint0004.pth")
    card = cli(
        "miso", "run", *flags, tmp_path / "frozen", "--model", "r@5", "--images", tmp_path / "own"
    ).json
    assert (card["model"], card["test_images"], list(card["maps"])) == (
        "r@5",
        4,
        ["ppm", "pcm", "ssm"],
    )
