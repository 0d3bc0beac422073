import csv
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import histopick
from histopick import InputError
from histopick.schemas.selections import TableOptions
from histopick.tables.reading import read_table
from histopick.tables.table import ScoreTable, Stated, assign_roles, make_columns
from histopick.tables.writing import to_csv
from tests.notices import notices

COLUMNS = {"epoch": [1, 2, 3], "rankme": [10.5, 1200.25, 11.5], "crc_f1": [0.81, 0.85, 0.83]}
CLEAN = "epoch,rankme,crc_f1\n1,10.5,0.81\n2,1200.25,0.85\n3,11.5,0.83\n"
FRAME = pd.DataFrame(COLUMNS)


def read(tmp_path, content, name="metrics.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, TableOptions())


SPELLINGS = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "powershell.csv": CLEAN.encode("utf-16"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "german.csv": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands.csv": CLEAN.replace("1200.25", '"1,200.25"'),
    "titled.csv": ("Résultats, par epoch\nEpoch,100\n\n" + CLEAN).encode("cp1252"),
    "padded.csv": CLEAN.replace(",", " , ").replace("\n", ",\n\n,,,\n"),
    "footer.csv": CLEAN + "mean,407.4,0.83\n",
    "concatenated.csv": CLEAN + CLEAN,
    "percent.csv": "epoch,rankme,crc_f1\n1,10.5,81\n2,1200.25,85\n3,11.5,83\n",
    "percent-signs.csv": "epoch,rankme,crc_f1\n1,10.5,81%\n2,1200.25,85 %\n3,11.5,83%\n",
    "shuffled.csv": "epoch,rankme,crc_f1\n3.0,11.5,0.83\n1,1.05e1,0.81\n2,1200.25,.85\n",
    "steps.csv": CLEAN.replace("epoch", "Step"),
    "pandas.csv": FRAME.to_csv(),
    "long.csv": FRAME.melt("epoch", var_name="Metric").to_csv(index=False),
    "records.json": FRAME.to_json(orient="records", indent=2),
    "pandas.json": FRAME.to_json(),
    "by-epoch.json": FRAME.set_index("epoch").to_json(orient="index"),
    "columns.json": json.dumps(COLUMNS),
    "wrapped.json": json.dumps({"run": "a", "history": FRAME.to_dict("records")}),
    "log.txt": "Starting\n" + FRAME.to_json(orient="records", lines=True) + '{"epoch": 4, "ra',
    "wandb.csv": FRAME.set_index("epoch")
    .add_prefix("my - run - ")
    .pipe(lambda f: pd.concat([f, f.add_suffix("__MIN"), f.add_suffix("__MAX")], axis=1))
    .to_csv(),
    "lightning.csv": "epoch,step,rankme,crc_f1\n,9,10.5,\n1,9,,0.81\n2,15,7,\n2,19,1200.25,\n"
    "2,19,,0.85\n3,29,11.5,0.83\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_table(tmp_path, name):
    assert read(tmp_path, SPELLINGS[name], name).to_columns() == COLUMNS


def test_spreadsheet_with_a_cover_sheet_and_a_title(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Scores")
    for row in [["Run 7"], [], list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]:
        sheet.append([None, *row])
    book.save(tmp_path / "scores.xlsx")
    assert read_table(tmp_path / "scores.xlsx", TableOptions()).to_columns() == COLUMNS


def test_after_a_restart_the_last_value_wins_with_a_warning(tmp_path):
    table = read(tmp_path, CLEAN + "2,20,\n")
    assert table.to_columns() == COLUMNS | {"rankme": [10.5, 20, 11.5]}
    assert "epoch 2" in notices(table)["repeated_rows"]
    (warning,) = notices(read(tmp_path, SPELLINGS["lightning.csv"])).values()
    assert "epoch 2: scored at several steps" in warning


@pytest.mark.parametrize("cell", ["", "NaN", "n/a", "#DIV/0!", "inf"])
def test_missing_values(tmp_path, cell):
    assert read(tmp_path, CLEAN.replace("10.5", cell)).to_columns()["rankme"] == [
        None,
        1200.25,
        11.5,
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "epoch,rankme\n", "no rows"),
        ("a.csv", "rankme,crc_f1\n1,2\n", "no header with an epoch"),
        ("a.csv", CLEAN.replace("10.5", "about 10"), "line 2, column 'rankme': 'about 10' is not"),
        ("a.csv", 'epoch,rankme\n1,"1,234"\n', "decimals or thousands"),
        ("a.csv", CLEAN.replace("10.5", "10,5"), "line 2 has 4 cells"),
        ("a.csv", CLEAN.replace("\n2,", "\n2.5,"), "line 3: epoch is '2.5'"),
        ("a.csv", "epoch,f1,f1\n1,2,3\n", "more than one column named f1"),
        ("a.csv", "Step,a - f1,a - f1__MIN,b - f1,b - f1__MIN\n1,1,1,1,1\n", "several runs"),
        ("a.csv", "Step,lr1 - f1,lr2 - f1\n1,1,1\n", r"several runs \(lr1, lr2\)"),
        ("a.csv", "epoch,lr1 - crc_f1,lr2 - crc_f1\n1,1,1\n", "several runs.*Keep only one"),
        ("a.csv", "epoch,f1\n1,0.81\n2,82.5\n3,0.83\n", r"jumps.*0.83 \(epoch 3\) and 82.5"),
        ("a.csv", "epoch,f1\n1,0.81\n2,0.82\n3,83\n", "jumps between fractions and percent"),
        ("a.csv", "epoch,f1\n1,0.9\n2,0.93\n3,70\n", "jumps between fractions and percent"),
        ("a.csv", "epoch,x [other]\n1,0.81\n2,82.5\n3,0.83\n", "x jumps between"),
        ("a.csv", "epoch,f1,f1_stderr\n1,0.8,-1\n", "f1_stderr has a negative value"),
        ("a.csv", "Step,lr1 - crc_f1,lr2 - bach_f1\n1,1,1\n", "several runs"),
        ("a.json", '[{"epoch": 1,', "not valid JSON"),
        ("a.xlsx", CLEAN, "not a readable spreadsheet"),
    ],
)
def test_bad_tables_name_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, content, name)


def test_a_table_past_the_limit_is_refused(tmp_path, set_limit):
    set_limit("max_table_bytes", 20)
    with pytest.raises(InputError, match="HISTOPICK_MAX_TABLE_BYTES"):
        read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("rank", ["RankMe", "val/rank_me", "LiDAR", "alpha-ReQ", "α-ReQ", "ALPHA REQ"]),
        (
            "classification",
            ["CRC F1", "test_acc1", "val/MulticlassAccuracy", "bach.AUROC", "top-1", "lower_gi_f1"],
        ),
        ("segmentation", ["MoNuSeg-AJI", "pannuke/mPQ", "DiceScore"]),
        (
            "other",
            [
                "expr_pearson",
                "Spearman",
                "luad C-index",
                "CohenKappa",
                "mIoU",
                "age_mean_absolute_error",
                "age_mae",
            ],
        ),
        (
            "ignored",
            ["mse", "val_mse", "recon_mse", "ssl_mse", "train_age_mae", "mae_lr", "crc_index"],
        ),
        ("ignored", ["loss", "train_acc", "held_out_egfr_auc", "extra_crc_auc", "Train RankMe"]),
        (
            "ignored",
            [
                "crc_f1_train",
                "dice_loss",
                "crc_f1_std",
                "test_acc5",
                "acc_top5",
                "accumulation",
                "lr",
                "auc_pvalue",
                "crc_f1_lower",
                "grad_acc",
                "rankme_n_samples",
            ],
        ),
    ],
)
def test_roles_from_names(role, names):
    assert [assign_roles([name], {})[name] for name in names] == [role] * len(names)


def test_one_score_of_each_benchmark_votes():
    names = ["crc_auc", "crc_balanced_accuracy", "CRC weighted F1", "bach_auc", "m_dice", "m_pq"]
    voting = [name for name, role in assign_roles(names, {}).items() if role != "ignored"]
    assert voting == ["CRC weighted F1", "bach_auc", "m_pq"]
    assert assign_roles(names, {"crc_auc": "classification"})["CRC weighted F1"] == "ignored"


def test_an_ignored_score_gets_no_substitute():
    names = ["crc_f1", "crc_acc"]
    assert {*assign_roles(names, {"crc_f1": "ignored"}).values()} == {"ignored"}
    assert assign_roles(names, {"crc_acc": "ignored"})["crc_f1"] == "classification"


@pytest.mark.parametrize(
    ("names", "are_one"),
    [
        (["crc_f1_fold0", "crc_f1_fold1"], True),
        (["pcam/val/accuracy", "pcam/test/accuracy"], True),
        (["crc_f1_macro", "crc_f1_TUM"], True),
        (["linear_f1_crc", "linear_f1_bach"], False),
        (["val/f1/crc", "val/f1/bach", "pannuke_20x_aji", "pannuke_40x_aji"], False),
    ],
)
def test_the_scores_of_one_dataset_share_a_vote(names, are_one):
    selection = histopick.select({"epoch": [0, 1]} | {c: [n / 9, 1] for n, c in enumerate(names)})
    assert ("shared_vote" in notices(selection)) == are_one


NAMES = ["crc_f1", "crc_auc", "crc_acc", "rankme", "mine", "train_f1", "m_aji", "x_mse"]
ROLES = st.sampled_from(["classification", "segmentation", "other", "rank", "ignored"])
DIRECTIONS = st.sampled_from(["higher", "lower"])


@given(
    st.dictionaries(st.sampled_from(NAMES), ROLES),
    st.dictionaries(st.sampled_from(NAMES), DIRECTIONS),
    st.sampled_from(["epoch", "step"]),
    st.floats(0, 1),
)
def test_export_reads_back_the_same(tmp_path_factory, roles, directions, axis, value):
    values = {name: np.array([value, np.nan]) for name in NAMES}
    table = ScoreTable([0, 5], make_columns(values, Stated(roles, directions)), axis)
    back = read(tmp_path_factory.mktemp("export"), to_csv(table))
    assert (back.to_columns(), back.axis) == (table.to_columns(), axis)
    assert (back.roles(), back.directions()) == (table.roles(), table.directions())


def test_export_keeps_formulas_as_text():
    table = ScoreTable([1], make_columns({"=cmd|x": np.array([-1.0])}, Stated()))
    assert to_csv(table) == "epoch,'=cmd|x\n1,-1.0\n"


@pytest.mark.parametrize(
    ("log", "lacks_benchmark"),
    [
        ("dino-paddle/train_backbone_log_pd.txt", True),
        ("dino-paddle/train_linear_log_pd.txt", False),
        ("dino-short/log.txt", True),
        ("lightning_logs/version_18/metrics.csv", True),
    ],
)
def test_real_logs(real_data, log, lacks_benchmark):
    path = real_data / "logs" / log
    lines = path.read_text().splitlines()
    if path.suffix == ".csv":
        rows = [row for row in csv.DictReader(lines) if row["fit/loss_epoch"]]
        column = "fit/loss_epoch"
    else:
        rows, column = [json.loads(line) for line in lines if line[0] == "{"], "train_loss"
    table = read_table(path, TableOptions())
    assert table.epochs == [int(row["epoch"]) for row in rows]
    assert table.to_columns()[column] == [float(row[column]) for row in rows]
    assert "repeated_rows" not in notices(table)

    if lacks_benchmark:
        with pytest.raises(InputError, match="no benchmark"):
            histopick.select(path)
    else:  # a linear probe that improves to the end
        assert histopick.select(path).recommended.epoch == 99


@pytest.mark.parametrize(
    "content",
    [
        "epoch,split,dataset,metric,value\n1,val,crc,f1,0.5\n1,train,crc,f1,0.9\n1,val,bach,f1,0.6",
        "epoch,split,dataset,f1\n1,val,crc,0.5\n1,train,crc,0.9\n1,val,bach,0.6",
    ],
)
def test_a_rows_split_and_benchmark_go_into_its_names(tmp_path, content):
    table = read(tmp_path, content)
    voting = {
        n: table.columns[n].values[0] for n, role in table.roles().items() if role != "ignored"
    }
    assert (voting, table.notices) == ({"val_crc_f1": 0.5, "val_bach_f1": 0.6}, [])


@pytest.mark.parametrize("scores", [(0.9, 1.2), (0.9, -3), (950, 800)])
def test_scores_that_are_neither_fractions_nor_percentages_are_refused(tmp_path, scores):
    with pytest.raises(InputError, match=rf"{scores[1]} \(epoch 2\)"):
        read(tmp_path, "epoch,f1\n1,{}\n2,{}".format(*scores))


def test_each_column_has_its_own_decimal_mark(tmp_path):
    table = read(tmp_path, "epoch;f1;rankme\n1;0,5;123.456\n2;0,6;99.5")
    assert table.to_columns() == {"epoch": [1, 2], "f1": [0.5, 0.6], "rankme": [123.456, 99.5]}


def test_a_score_that_starts_below_one_percent_is_in_percent_with_its_error(tmp_path):
    table = read(tmp_path, "epoch,acc,acc_stderr\n1,0.1,0.05\n2,0.8,0.2\n3,35,1\n4,60,2")
    assert table.columns["acc"].values == pytest.approx([0.001, 0.008, 0.35, 0.6])
    assert table.columns["acc"].stderr == pytest.approx([0.0005, 0.002, 0.01, 0.02])
    assert "0.8 (epoch 2)" in notices(table)["percentages"]


@pytest.mark.parametrize("last", ['{"epoch": 4, "ra', '"epoch": 4}', "\0\0\0"])
def test_a_broken_last_line_of_json_lines_gets_a_note(tmp_path, last):
    table = read(tmp_path, FRAME.to_json(orient="records", lines=True) + last, "log.txt")
    assert table.to_columns() == COLUMNS
    assert "line 4" in notices(table)["skipped_rows"]


def test_names_with_a_dash_may_be_benchmarks(tmp_path):
    table = read(tmp_path, "epoch,CRC - Test F1,BACH - Test F1\n1,0.5,0.6")
    assert len(table.benchmarks()) == 2
    assert "CRC, BACH" in notices(table)["taken_for_benchmarks"]


@pytest.mark.parametrize(
    ("better", "names"),
    [
        ("lower", ["val_loss", "dice_loss", "top1_error", "expr_MSE", "ageMAE", "crc_rmse"]),
        ("higher", ["mae_crc_f1", "neg_mean_squared_error", "mine", "glossary"]),
    ],
)
def test_directions_from_names(better, names):
    columns = make_columns(dict.fromkeys(names, np.ones(1)), Stated(dict.fromkeys(names, "other")))
    assert {name: c.direction for name, c in columns.items()} == dict.fromkeys(names, better)


@pytest.mark.parametrize(
    ("ignored", "left"),
    [("CRC", ["pannuke_20x_aji", "pannuke_40x_aji"]), ("pannuke", ["val/crc/f1"])],
)
def test_a_benchmark_is_ignored_by_its_name(ignored, left):
    names = ["epoch", "val/crc/f1", "val/crc/auc", "pannuke_20x_aji", "pannuke_40x_aji"]
    table = read_table({name: [1] for name in names}, TableOptions(ignore=[ignored]))
    assert [column.name for column in table.benchmarks()] == left


@pytest.mark.parametrize(
    ("content", "options", "axis", "places"),
    [
        ("epoch,step,f1\n1,10,.5\n2,20,.6", {}, "epoch", [1, 2]),
        ("epoch,step,f1\n1,10,.5\n2,20,.6", {"axis": "step"}, "step", [10, 20]),
        ("epoch,step,f1\n0,10,.5\n0,20,.6\n1,30,.7", {}, "step", [10, 20, 30]),
        ("epoch,step,f1\n0,10,.5\n0,20,.6\n1,30,.7", {"axis": "epoch"}, "epoch", [0, 1]),
        ("epoch,step,f1,loss\n.5,5,,2\n1,10,.5,\n1.5,15,,1\n2,20,.6,", {}, "step", [10, 20]),
        ("epoch,step,f1\n0,10,.5\n0,20,.6\n1,10,.7\n1,20,.8", {}, "epoch", [0, 1]),
        ("epoch,step,f1\n1,1,.5\n2,2,.6\n1,3,.7\n2,4,.8", {}, "epoch", [1, 2]),
        ("file,f1\nstep750k.pt,.5\nstep1.5M.pt,.6", {}, "step", [750_000, 1_500_000]),
        ("iteration,f1\n10,.5", {}, "step", [10]),
        ("File,f1\nckpt_ep10.pt,.5\nckpt_ep9.pt,.6", {}, "epoch", [9, 10]),
        ("file,f1\nep1.pt,.5\nep4.pt,.6\nMean,.55\n(end)", {}, "epoch", [1, 4]),
        ("path,f1\nr3\\5\\model.pt,.5\nr3\\7\\model.pt,.6", {}, "epoch", [5, 7]),
        ("checkpoint,f1\ncheckpoint-500,.5\ncheckpoint-1000,.6", {}, "step", [500, 1000]),
        ("ckpt,f1\nepoch=0-step=10.ckpt,.5\nepoch=0-step=20.ckpt,.6", {}, "step", [10, 20]),
        ("ckpt,f1\nepoch=0-step=10.ckpt,.5\nepoch=1-step=20.ckpt,.6", {}, "epoch", [0, 1]),
        ("file,f1\nearly.pt,.5\nlate.pt,.6", {}, "epoch", [1, 2]),
        ("File,scores.xlsx\nepoch,f1\n7,.5", {}, "epoch", [7]),
    ],
)
def test_the_axis(tmp_path, content, options, axis, places):
    (tmp_path / "a.csv").write_text(content)
    table = read_table(tmp_path / "a.csv", TableOptions(**options))
    assert (table.axis, table.epochs) == (axis, places)


@pytest.mark.parametrize(
    ("table", "axis", "message"),
    [
        ({"epoch": [1], "f1": [1]}, "step", "no step column"),
        ({"step": [1], "f1": [1]}, "epoch", "no epoch column"),
        ({"epoch": [1, 2], "step": [5, 5], "f1": [1, 1]}, "step", "does not grow"),
        ({"epoch": [0.5], "f1": [1]}, None, "column of steps"),
    ],
)
def test_an_axis_that_the_table_lacks_is_refused(table, axis, message):
    with pytest.raises(InputError, match=message):
        histopick.select(table, axis=axis)


def test_files_without_numbers_are_taken_in_order_and_that_is_said():
    selection = histopick.select({"file": ["b.pt", "a.pt"], "f1": [0.5, 0.6]})
    assert selection.recommended.file == "a.pt"
    assert "a.pt" in notices(selection)["numbered_by_order"]


@pytest.mark.parametrize("cells", ["0.8,0.01", "80,1", "80%,1%", "80,1%", "80%,1"])
def test_a_standard_error_is_in_its_scores_unit(tmp_path, cells):
    column = read(tmp_path, f"epoch,f1,f1_stderr\n1,{cells}").columns["f1"]
    assert [*column.values, *column.stderr] == pytest.approx([0.8, 0.01])


def test_one_whole_line_of_json_is_enough(tmp_path):
    assert read(tmp_path, '{"epoch": 1, "f1": 0.5}\n{"epoch": 2, "f', "log.txt").epochs == [1]


def test_flags_settle_that_names_with_a_dash_are_benchmarks():
    names = ["A - crc_f1", "B - crc_f1"]
    table = read_table({n: [1] for n in ["Step", *names]}, TableOptions(classification=names))
    assert len(table.benchmarks()) == 2


@pytest.mark.parametrize("index", [None, "stored", "range"])
def test_typed_columns_give_what_their_text_gives(tmp_path, index):
    frame = pd.DataFrame(
        {
            "epoch": [0, 1, 2],
            "crc_f1": np.array([50, np.nan, 75], np.float32),
            "rankme": pd.array([3, None, 1234], "Int64"),
            "bach": [{"f1": 0.5}, {"f1": 0.25}, None],
            "file": ["a.pt", None, "c.pt"],
        }
    )
    if index:
        epochs = pd.RangeIndex(3, name="epoch") if index == "range" else frame["epoch"].copy()
        frame = frame.drop(columns="epoch").set_index(epochs)
    frame.to_parquet(tmp_path / "t.parquet", index=index == "stored" or None)
    for source in (frame, tmp_path / "t.parquet", frame):  # reading must not change the frame
        table = read_table(source, TableOptions())
        assert table.files == {0: "a.pt", 2: "c.pt"}
        assert {name: own for name, own in table.to_columns().items() if any(own)} == {
            "epoch": [0, 1, 2],
            "crc_f1": [0.5, None, 0.75],
            "rankme": [3, None, 1234],
            "bach/f1": [0.5, 0.25, None],
        }


def test_masked_scores_are_missing_and_dates_stay_dates():
    scores = np.ma.masked_array([0.99, 0.7], mask=[True, False])
    table = read_table({"epoch": [1, 2], "crc_f1": scores}, TableOptions())
    assert table.to_columns()["crc_f1"] == [None, 0.7]
    days = pd.to_datetime(["2020-01-01", "2020-01-02"]).as_unit("ns")
    frame = pd.DataFrame({"run": days, "epoch": 1, "crc_f1": [0.5, 0.9]})
    assert histopick.select(frame).run == "2020-01-02 00:00:00"


def test_a_wandb_run_with_no_score_is_left_out(tmp_path):
    (file := tmp_path / "t.csv").write_text("Step,a - crc_f1,b - crc_f1\n1,0.5,\n2,0.6,\n")
    assert "b" in notices(histopick.select(file))["unscored_run"].split(",")[0].split()
