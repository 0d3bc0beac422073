import csv
import io

import pytest

from tools.fixtures.miniatures import box, tissue_on_glass, write_geojson, write_slide, write_toml

PINK, BLUE = (220, 120, 160), (110, 90, 190)


@pytest.fixture
def study(tmp_path):
    """Twelve 40× slides, of which the mutant ones have a blue tile."""
    rows = ["slide,label,patient"]
    for n in range(12):
        pixels = tissue_on_glass(n, (448, 1344), PINK)
        pixels[:224, :224] = tissue_on_glass(n, (224, 672), BLUE if n % 2 else PINK)[:, :224]
        write_slide(tmp_path / "study/slides" / f"s{n}.tif", pixels, mpp=0.25)
        rows.append(f"s{n},{['Mutant', 'mutant ', 'MUTANT'][n % 3] if n % 2 else 'wild'},p{n}")
    (table := tmp_path / "study/labels.csv").write_text("\n".join(rows))
    return table


def test_slides_and_a_table_go_to_an_auc(cli, client, study, checkpoints, tmp_path):
    def evaluate(view, run, **slide):
        config = {
            "benchmark_slides": {"view": view},
            "slide": {"splits": 2, "weight_decays": [0], **slide},
        }
        flags = [f"--held-out=egfr={study}", "--config", write_toml(tmp_path / "c.toml", **config)]
        table = cli(
            "evaluate", checkpoints / "checkpoint0000.pth", "--run", run, *flags, "--json"
        ).json["table"]
        jobs = client.api.jobs(client.run(run).id)
        dataset = client.api.dataset(client.api.run_info(client.run(run).id).evaluations[0].dataset)
        return table["held_out_egfr_auc"][0], jobs, dataset

    auc, jobs, dataset = evaluate("both", "both")
    assert auc == 1
    assert [job.kind for job in jobs] == ["embed"] * 12 + ["evaluate"]
    assert dataset.manifest.classes == {"MUTANT": 6, "wild": 6}
    files = cli("run", "download", "both", "--epoch", 1, "-o", tmp_path / "out", "--json").json
    assert sum("attention" in file for file in files) in (3, 4)
    assert dataset.manifest.slides[0].tiles == 10

    paired = cli("dataset", "add", "paired", study, "--group-regex", r"s(\d)", "--json").json
    assert (dataset.manifest.groups, paired["manifest"]["groups"]) == (12, 10)
    assert "do not apply" in cli("dataset", "add", "x", study, "--max-tiles", 5, status=2).err

    for view, tiles in (("40x", 8), ("pseudo-20x", 2), ("20x", 2)):
        config = write_toml(tmp_path / "c.toml", benchmark_slides={"view": view})
        added = cli("dataset", "add", view, study, "--config", config, "--json").json
        assert {slide["tiles"] for slide in added["manifest"]["slides"]} == {tiles}


def test_bad_slides_are_named_before_any_work(cli, client, study, checkpoints, tmp_path):
    write_slide(study.with_name("slides") / "s0.tif", tissue_on_glass()[:, 896:], mpp=0.25)
    write_slide(study.with_name("slides") / "s1.tif", tissue_on_glass(), mpp=0.5)
    jobs, config = (
        client.api.jobs(),
        write_toml(tmp_path / "c.toml", benchmark_slides={"view": "pseudo-20x"}),
    )
    flags = [f"--benchmark=egfr={study}", "--config", config]
    error = cli("evaluate", checkpoints / "checkpoint0000.pth", *flags, status=2).err
    assert "s0.tif gives no tile: it has no tissue" in error
    assert "s1.tif was scanned at 0.5 µm/px, too coarse for 0.25" in error
    assert client.api.jobs() == jobs


def test_outlined_slides_as_a_held_out_task_and_compare(cli, checkpoints, suite, tmp_path):
    for n in range(5):
        pixels = tissue_on_glass(n, (448, 1344), PINK)
        pixels[:, :448] = tissue_on_glass(n, (448, 672), BLUE)[:, :448]
        write_slide(tmp_path / "luad" / f"{n}.tif", pixels, mpp=2)
        regions = [
            ("Solid" if n else "solid", [box(0, 0, 448, 448)]),
            ("acinar", [box(448, 0, 896, 448)]),
        ]
        write_geojson(tmp_path / "luad" / f"{n}.geojson", regions)
    command = [
        "evaluate",
        checkpoints,
        "--run",
        "=a|<b>",
        *suite,
        f"--held-out=luad={tmp_path / 'luad'}",
    ]
    assert "held_out_luad" in cli(*command, "--dry-run").out
    assert "held_out_luad_auc 1.000 (+0.0000)" in " ".join(cli(*command).out.split())

    models = ["=a|<b>", "random:vit_tiny", checkpoints / "checkpoint0004.pth"]
    comparison = cli("compare", *models, "--json").json
    assert [column["name"] for column in comparison["columns"]] == ["crc_f1", "held_out_luad_auc"]
    assert [len(row["scores"]) for row in comparison["rows"]] == [2] * 6
    table = cli("metrics", "export", "=a|<b>", "--json").json
    assert comparison["rows"][-1]["scores"]["crc_f1"]["value"] == table["crc_f1"][1]
    rows = list(csv.DictReader(io.StringIO(cli("compare", *models, "--format", "csv").out)))
    assert (rows[3]["run"], rows[3]["pick"], float(rows[3]["crc_f1"])) == (
        "'=a|<b>",
        "final",
        table["crc_f1"][2],
    )
    assert r"| =a\|\<b\> | all_round |" in cli("compare", *models, "--format", "markdown").out
    assert "random:vit_tiny" in cli("compare", *models).out

    flags = ["--group-regex", "^[0-2]|tif", "--json"]
    assert cli("dataset", "add", "luad", tmp_path / "luad", *flags).json["manifest"]["groups"] == 4
    assert "can be set aside" in cli(*command, "--group-regex", "tif", status=2).err

    write_geojson(tmp_path / "luad/0.geojson", [("solid", [box(5000, 0, 6000, 448)])])
    assert "0.tif gives no tile: its outlines miss" in cli(*command, status=2).err
