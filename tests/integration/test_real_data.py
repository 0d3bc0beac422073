import numpy as np
import pandas
import pytest

# Epoch: RankMe, α-ReQ, and F1 with the paper's head, as measured by an independent implementation.
REFERENCE = {1: (4.67, 3.421, 0.671), 13: (6.46, 3.712, 0.743), 21: (7.03, 3.633, 0.771)}
TRAINER_OUTPUTS = {
    "dinov2_teacher": ("dinov2-run/eval/training_12499/teacher_checkpoint.pth", "student"),
    **{
        f"dino_{branch}_epoch_{epoch}": (f"dino-run/checkpoint{epoch - 1:04}.pth", branch)
        for branch in ("student", "teacher")
        for epoch in range(1, 22, 4)
    },
}


def test_embed_matches_the_trainers_own_forward_passes(cli, real_data, tmp_path):
    expected = np.load(real_data / "checkpoints/expected.npz")
    assert set(expected) == {"paths", *TRAINER_OUTPUTS}
    for key, (file, branch) in TRAINER_OUTPUTS.items():
        tiles, output = real_data / "CRC-VAL-HE-7K", tmp_path / "features.npz"
        cli("embed", real_data / "checkpoints" / file, tiles, "-o", output, "--branch", branch)
        written = np.load(output)
        assert written["features"].dtype == np.float32
        assert written["paths"].tolist() == expected["paths"].tolist()
        np.testing.assert_allclose(written["features"], expected[key], atol=1e-4, rtol=0)


def test_a_dino_run_on_the_kather_tiles(cli, real_data):
    tiles = real_data / "Kather_texture_2016_image_tiles_5000"
    files = [
        real_data / f"checkpoints/dino-run/checkpoint{epoch - 1:04}.pth" for epoch in REFERENCE
    ]
    flags = ["--tiles", tiles, "--benchmark", f"k={tiles}", "--rank-metrics", "rankme,alpha_req"]
    selection = cli("evaluate", *files, *flags, "--profile", "quick", "--no-groups", "--json").json
    rankme, alpha, f1 = np.transpose(list(REFERENCE.values()))
    assert selection["table"]["rankme"] == pytest.approx(rankme, rel=0.01)
    assert selection["table"]["alpha_req"] == pytest.approx(alpha, rel=0.01)
    assert np.all(selection["table"]["k_f1"] > f1 - 0.06)
    assert selection["picks"]["all_round"]["file"] == "checkpoint0020.pth"


def test_the_readmes_two_commands_test_on_whole_slides_and_export_the_answer(
    cli, real_data, tmp_path
):
    tiles, run = (
        real_data / "Kather_texture_2016_image_tiles_5000",
        real_data / "checkpoints/dino-run",
    )
    best = cli("evaluate", run, "--run", "luad", f"--benchmark=crc={tiles}", "--json").json[
        "recommended"
    ]
    assert cli("export", "luad", "-o", tmp_path / "best", "--json").json["epoch"] == best["epoch"]
    cli("run", "download", "luad", "--epoch", best["epoch"], "-o", tmp_path)
    tested = pandas.read_csv(next(tmp_path.glob("*samples.csv")))
    slides = tested.path.str.extract(r"HE-(\d+)")[0]
    # Slide 06 has every empty tile, so it always trains.
    assert tested.groupby(slides).repeat.nunique().to_dict() == {
        f"0{n}": 1 for n in (1, 2, 3, 4, 5, 7, 8)
    }
    assert len(tested) == sum("HE-06" not in file.name for file in tiles.glob("*/*.tif"))


def test_a_held_out_task_on_other_source_slides_changes_no_pick(cli, real_data, tmp_path):
    tiles = sorted((real_data / "Kather_texture_2016_image_tiles_5000").glob("0[1-4]*/*.tif"))[::3]
    for name, slides in (("benchmark", "1357"), ("task", "2468")):
        rows = [
            f"{tile},{tile.parent.name}"
            for tile in tiles
            if tile.name.split("HE-0")[1][0] in slides
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["path,label", *rows]))
    command = ["evaluate", real_data / "checkpoints/dino-run", "--run", "split", "--json"]
    flags = ["--tiles", tmp_path / "benchmark.csv", f"--benchmark=k={tmp_path / 'benchmark.csv'}"]
    without = cli(*command, *flags, "--rank-metrics", "rankme").json
    selection = cli(*command, f"--held-out=other={tmp_path / 'task.csv'}").json
    assert selection["picks"] == without["picks"]
    table = selection["table"]
    judged = {e for e, auc in zip(table["epoch"], table["held_out_other_auc"], strict=True) if auc}
    assert judged == {21, selection["picks"]["all_round"]["epoch"]}
