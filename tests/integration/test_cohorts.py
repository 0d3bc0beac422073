"""Cohort tables as labs keep them, external validation, and trainers' folders."""

import io
import shutil
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import histopick
from histopick.datasets.layouts import read_dataset
from histopick.datasets.splits import repeated_splits
from histopick.errors import InputError
from histopick.methods.survival import outcomes_of, patients_of
from histopick.schemas.settings import SplitSettings
from tests.notices import notices
from tools.fixtures.miniatures import IMAGES, assert_same, prefixed, saved, timm_vit


def tile(path, seed, kind):
    """The classes overlap, so that a score depends on the split."""
    random = np.random.default_rng(seed)
    colour = np.array([150, 90, 160]) + 12 * kind + random.integers(-20, 20, 3)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((colour + random.integers(-30, 30, (16, 16, 3))).astype(np.uint8)).save(path)


def table(folder, name="t.csv", count=24, seed=0, **columns):
    rows = [["path", *columns]]
    for n in range(count):
        tile(folder / f"{seed}/{n}.png", 1000 * seed + n, n % 2)
        rows.append([f"{seed}/{n}.png", *(str(own[n % len(own)]) for own in columns.values())])
    (folder / name).write_text("".join(",".join(row) + "\n" for row in rows))
    return folder / name


def index(file, **options):
    return read_dataset(file, needs_classes=True, **options).sample(None).separated.index


def test_the_label_is_the_one_column_that_can_be_or_is_asked_for(tmp_path):
    others = {
        "Patients": range(12),
        "age": range(40, 64),
        "x": (0, 224),
        "who": ("S19-100", "S19-101"),
    }
    found = index(table(tmp_path, subtype="ab", **others))
    assert ({*found.labels}, len({*found.groups})) == ({"a", "b"}, 12)
    file = table(tmp_path, subtype="ab", er="+-", who=range(8))
    with pytest.raises(InputError, match=r"subtype, er and who.*--column label=subtype"):
        index(file)
    found = index(file, stated={"label": ["ER"], "patient": ["who"]})
    assert ({*found.labels}, len({*found.groups})) == ({"+", "-"}, 8)


@pytest.mark.parametrize(
    "cell",
    [
        "[Not Available]",
        "not reported",
        "'--",
        "Unknown.",
        "?",
        "-",
        "\u2014",
        "Unknown/Not Reported",
    ],
)
def test_a_missing_value_is_no_class(tmp_path, cell):
    with pytest.raises(InputError, match="has no label"):
        index(table(tmp_path, label=["a", "b", cell]))


def test_spellings_of_a_class_are_one_and_signs_stay(tmp_path):
    labels = ["tumour", "Tumour.", "\uff54umour", "ER+", "ER-", "ER\u2212", "in situ", "in-situ"]
    assert {*index(table(tmp_path, label=labels)).labels} == {"tumour", "ER+", "ER-", "in situ"}


@pytest.mark.parametrize(
    ("folder", "has_a_table"), [("patient_00{}_node_1", False), ("P10{}", True)]
)
def test_patients_folders_are_no_classes(tmp_path, folder, has_a_table):
    for n in range(6):
        tile(tmp_path / folder.format(n % 3) / f"{n}.png", n, 0)
    if has_a_table:
        (tmp_path / "metadata.csv").write_text("patient,tumor\n1,0\n")
    with pytest.raises(InputError, match="like patients"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_users_folds_are_the_repeats_and_leak_no_patient(tmp_path, is_wide):
    folds = [n // 8 for n in range(24)]
    wide = {f"fold_{k}": ["test" if own == k else "train" for own in folds] for k in range(3)}
    patients = [*range(23), 0]  # the last row is of the first's patient, in another fold
    file = table(tmp_path, label="ab", patient=patients, **(wide if is_wide else {"fold": folds}))
    found = index(file)
    rows = np.array([int(path[2:-4]) for path in found.paths])
    splits = repeated_splits(found, SplitSettings(repeats=5), 0, validate=False)
    assert [sorted(rows[p.test]) for p in splits] == [[*range(k, k + 8)] for k in (0, 8, 16)]
    assert [sorted(rows[p.train]) for p in splits[::2]] == [[*range(8, 23)], [*range(1, 16)]]


@pytest.mark.parametrize(
    ("time", "event", "words"),
    [
        ("OS_MONTHS", "OS_STATUS", ("0:LIVING", "1:DECEASED")),
        ("survival_months", "censorship", (1, 0)),
        ("OS.time", "OS", (0, 1)),
        ("days", "censored", ("censored", "dead")),
        ("duration", "vital_status", ("Alive", "Dead")),
    ],
)
def test_the_usual_survival_headers(tmp_path, time, event, words):
    def outcomes(**columns):
        file = table(tmp_path, patient=[f"p{n}" for n in range(24)], **columns)
        found = patients_of(read_dataset(file).sample(None).separated.index)
        return found.time.tolist(), found.event.tolist()

    plain = outcomes(time=range(24), event=(0, 1, 1))
    assert outcomes(**{time: range(24), event: (*words, words[1])}) == plain
    with pytest.raises(InputError, match="patient p4"):
        outcomes(**{time: [1, 2, 3, 4, -7, *range(19)], event: words})


def test_the_same_tiles_score_alike_in_any_container(tmp_path):
    rows = []
    for n in range(60):
        tile(file := tmp_path / "top/tiles" / "ab"[n % 2] / f"{n}.png", n, n % 2)
        rows.append(
            {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": "ab"[n % 2]}
        )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "tiles.parquet")
    places = [tmp_path / "top/tiles", tmp_path / "top", tmp_path / "tiles.parquet"]
    places += [
        shutil.make_archive(tmp_path / "t", form, tmp_path, "top") for form in ("zip", "gztar")
    ]
    scores = histopick.measure(timm_vit(), benchmarks={f"b{n}": p for n, p in enumerate(places)})
    assert len({scores[f"b{n}_f1"] for n in range(5)}) == 1
    assert 0 < scores["b0_f1"] < 1


def test_external_validation_tests_the_benchmarks_own_heads(cli, client, tmp_path):
    """A head of its own would learn a cohort whose labels are swapped."""
    for n in range(40):
        for name, label in (("own", n % 2), ("same", n % 2), ("swapped", 1 - n % 2)):
            tile(tmp_path / name / "ab"[label] / f"{n}.png", n + 100 * len(name), 5 * (n % 2) - 2)
    model, flags = saved(tmp_path, timm_vit().state_dict()), ["--run", "external", "--json"]
    tasks = [f"--held-out={name}:from:own={tmp_path / name}" for name in ("same", "swapped")]
    found = cli("evaluate", model, f"--benchmark=own={tmp_path / 'own'}", *tasks, *flags).json
    assert (
        found["table"]["held_out_same_f1"][0] > 0.8 > 0.2 > found["table"]["held_out_swapped_f1"][0]
    )
    results = client.api.checkpoint(run := client.run("external").id, 0).results
    heads = [
        [results[name].details[key] for key in ("weight_decay", "epochs", "threshold")]
        for name in ("own", "held_out_same")
    ]
    assert heads[0] == heads[1]
    jobs = client.api.jobs(run)
    assert (cli("evaluate", model, *flags).json["table"], client.api.jobs(run)) == (
        found["table"],
        jobs,
    )

    (tmp_path / "same/b").rename(tmp_path / "same/c")
    assert "the class 'c'" in cli("evaluate", model, tasks[0], *flags, status=2).err


def test_a_run_keeps_its_columns_and_a_mistyped_one_is_refused(cli, tmp_path):
    file, model = table(tmp_path, one="ab", two="aabb"), saved(tmp_path, timm_vit().state_dict())
    command = ["evaluate", model, "--run", "columns", f"--benchmark=c={file}"]
    assert "one, two" in cli(*command, "--column=label=one", "--column=site=x", status=2).err
    first = cli(*command, "--column", "label=one", "--json").json
    assert cli(*command, "--json").json["table"] == first["table"]
    other = table(tmp_path, "u.csv", seed=1, dx="ab", er="+-")
    later = cli(*command, f"--benchmark=d={other}", "--column=label=dx", "--json").json
    assert later["table"]["c_f1"] == first["table"]["c_f1"]
    assert "data_changed" not in notices(cli(*command[:-1], "--json").json)


def test_a_run_of_dinov3_is_one_curve_of_teachers(cli, tiles, tmp_path):
    for step in (10, 20, 30):
        teacher = prefixed("backbone.", timm_vit(step))
        if step < 30:
            saved(
                tmp_path, {"teacher": teacher}, f"run/eval/training_{step}/teacher_checkpoint.pth"
            )
        if step > 10:
            whole = {"student": prefixed("backbone.", timm_vit(step + 1)), "teacher": teacher}
            saved(tmp_path, whole | {"iteration": step}, f"run/ckpt/{step}/state.pth")
    found = cli("evaluate", tmp_path / "run", f"--benchmark=crc={tiles}", "--json").json
    assert (found["branch"], found["table"]["epoch"], found["runs"]) == (
        "teacher",
        [10, 20, 30],
        [],
    )


def test_a_sweeps_new_run_has_the_sweeps_options(cli, tiles, tmp_path):
    for seed in range(3):
        saved(tmp_path, timm_vit(50 + seed).state_dict(), f"sweep/lr{'abc'[seed]}/epoch1.pt")
        if seed:
            flags = [f"--benchmark=crc={tiles}"] if seed == 1 else []
            found = cli("evaluate", tmp_path / "sweep", *flags, "--json").json
    assert len(found["runs"]) == 3


def test_a_file_that_was_rotated_away_fails_no_later_command(cli, tiles, tmp_path):
    files = [saved(tmp_path, timm_vit(60 + n).state_dict(), f"run/epoch{n}.pt") for n in (1, 2)]
    command = ["evaluate", tmp_path / "run", "--in-place", f"--benchmark=crc={tiles}", "--json"]
    cli(*command)
    files[0].unlink()
    for _ in range(2):
        assert (
            "epoch 1"
            in notices(cli(*command, f"--tiles={tiles}", "--rank-metrics=rankme").json)["file_gone"]
        )


def test_inputs_that_would_never_end_are_refused(cli, tmp_path, monkeypatch):
    import h5py

    from histopick._utils import archives

    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10**9, 8, 8, 3), np.uint8, chunks=(1, 8, 8, 3))
    assert (
        "declares 1,000,000,000" in cli("dataset", "add", "h", tmp_path / "huge.h5", status=2).err
    )

    (tmp_path / "deep.toml").write_text("a = " + "[" * 10**4)
    flags = ["--config", tmp_path / "deep.toml", f"--benchmark=a={tmp_path}"]
    assert "TOML" in cli("evaluate", saved(tmp_path, {}), *flags, status=2).err

    (tmp_path / "zeros").mkdir()
    (tmp_path / "zeros/0.png").write_bytes(bytes(2 * 10**7))
    monkeypatch.setattr(archives, "LEAST_BOMB_BYTES", 10**6)
    bomb = shutil.make_archive(tmp_path / "bomb", "gztar", tmp_path / "zeros")
    assert "times its size" in cli("dataset", "add", "b", bomb, status=2).err

    Image.new("RGB", (8, 8)).save(small := io.BytesIO(), "PNG")
    with zipfile.ZipFile(tmp_path / "padded.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("0.png", small.getvalue() + bytes(4 * 10**7))
    assert cli("dataset", "add", "p", tmp_path / "padded.zip", "--json").json["count"] == 1


def test_adapters_are_scored_in_place_beside_one_base(cli, client, tiles, tmp_path):
    from tests.torch.test_adapters import adapted

    base = saved(tmp_path, timm_vit(70).state_dict(), "base.pt")
    (model := adapted(timm_vit(70), ["qkv"])).save_pretrained(tmp_path / "run/checkpoint-200")
    flags = ["--init", base, "--in-place", f"--benchmark=crc={tiles}", "--run=lora", "--json"]
    assert cli("evaluate", tmp_path / "run", *flags).json["table"]["epoch"] == [0, 200]
    assert all(c.in_place for c in client.api.checkpoints(client.run("lora").id))
    assert_same(histopick.encoders.load("lora@200")(IMAGES), model.merge_and_unload()(IMAGES))


@pytest.mark.parametrize(
    ("columns", "stated", "expected"),
    [
        ("OS_MONTHS vital_status year", {}, "OS_MONTHS vital_status"),
        ("time event OS_MONTHS OS_STATUS", {}, "time event"),
        ("DFS_MONTHS DFS_STATUS vital_status", {"time": ["DFS_MONTHS"]}, "DFS_MONTHS DFS_STATUS"),
        ("PFS_MONTHS OS_STATUS", {}, None),
        ("time uncensored", {"event": ["uncensored"]}, None),
    ],
)
def test_times_and_events_are_of_one_endpoint(tmp_path, columns, stated, expected):
    cells = {name: [0] + [1] * (n + 1) for n, name in enumerate(columns.split())}
    found = read_dataset(table(tmp_path, **cells), stated=stated).sample(None).separated.index
    if not expected:
        with pytest.raises(InputError, match=r"endpoint|Rename"):
            outcomes_of(found)
        return
    for values, name in zip(outcomes_of(found).values(), expected.split(), strict=True):
        assert values.tolist() == [*map(float, found.attributes[name])]


def test_an_external_cohort_is_read_by_its_own_headers(client, tmp_path):
    times, events = range(40, 0, -1), (1, 1, 0)
    own = table(tmp_path, "own.csv", 40, OS_MONTHS=times, OS_STATUS=events, MKI67=range(40))
    same = table(tmp_path, "same.csv", 40, 1, OS_MONTHS=times, OS_STATUS=events, MKI67=range(40))
    other = table(tmp_path, "other.csv", 40, 1, days=times, censorship=(0, 0, 1), mki67=range(40))
    options = {
        "benchmarks": {"s:survival": own, "r:regression": own},
        "config": {"regression": {"targets": ["MKI67"]}},
        "client": client,
    }
    tasks = {f"{b}{n}:from:{b}": file for b in "sr" for n, file in enumerate((same, other))}
    model = saved(tmp_path, timm_vit().state_dict())
    found = histopick.evaluate(model, "headers", held_out=tasks, **options).table
    assert found["held_out_s0_cindex"] == found["held_out_s1_cindex"] != [None]
    assert found["held_out_r0_pearson"] == found["held_out_r1_pearson"] != [None]
    lacking = {"r2:from:r": table(tmp_path, "none.csv", 40, 2, age=range(40))}
    with pytest.raises(InputError, match=r"(?i)mki67"):
        histopick.evaluate(model, "headers", held_out=lacking, **options)


def test_runs_of_unlike_trainers_stay_apart(cli, tiles, tmp_path):
    both = {name: prefixed("backbone.", timm_vit(80)) for name in ("student", "teacher")}
    saved(tmp_path, both, "sweep/dino/epoch1.pt")
    saved(tmp_path, timm_vit(81).state_dict(), "sweep/mae/epoch1.pt")
    assert (
        len(cli("evaluate", tmp_path / "sweep", f"--benchmark=c={tiles}", "--json").json["runs"])
        == 2
    )
