"""The answers to the study's three questions, and the tables of scores behind them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
from scipy.stats import spearmanr
from sqlalchemy import select

import histopick
from histopick.checkpoints.discovery import default_run_name
from histopick.schemas.selections import Selection
from histopick.selection.noise import KnownNoise
from histopick.tables.companions import CORRELATION, PAIRED, STDERR, noise_columns
from histopick.tables.table import Column, ScoreTable
from histopick_store.models import Run
from histopick_store.results import run_table
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from validation.study.training import EVERY_SCORE, RUN

Z_95 = 1.96
VOTING = ["linear_f1", "monuseg_aji"]
HELD_OUT = ["test_linear_f1", "test_few_shot_f1", "test_robustness_ri"]
DRAWN = "|".join([*VOTING, "held_out_test_few_shot_f1"])
LABEL_FREE = ["rankme", "lidar", "alpha_req", "stain_stability", "patch_locality"]


def answer(encoders: list[str], output: Path) -> None:
    run, every = scores_of(RUN), scores_of(EVERY_SCORE)
    assert run.weights == every.weights
    columns = {name: column_of(run, name) for name in ["loss", *LABEL_FREE, *VOTING]}
    columns |= {name: column_of(every, name) for name in [*HELD_OUT, "logistic_f1"]}
    checkpoints, by_encoder = checkpoint_table(run.epochs, columns), encoder_table(encoders)
    output.mkdir(exist_ok=True)
    checkpoints.round(5).to_csv(output / "checkpoints.csv", index=False)
    by_encoder.round(3).to_csv(output / "encoders.csv")
    with histopick.Client() as client:
        selection = client.run(RUN, create=False).select()
    drawn = histopick.select(checkpoints.filter(regex=f"^(epoch|{DRAWN})"))
    assert drawn.recommended.epoch == selection.recommended.epoch
    drawn.plot().save(output / "curves.png")

    show("1. The peaks", peaks(run.epochs, columns))
    show("2. Gains over the last checkpoint", choices(selection, columns))
    show("3. The encoders", by_encoder.round(3))
    for title, first, second in (
        ("The two heads, over encoders", by_encoder.adam_f1, by_encoder.logistic_f1),
        ("The two heads, over checkpoints", checkpoints.linear_f1, checkpoints.extra_logistic_f1),
    ):
        print(f"{title}: Spearman's correlation is {spearmanr(first, second).statistic:.2f}")


def scores_of(name: str) -> ScoreTable:
    """From the store, since only it has the bootstrap's resamples."""
    with Store(StoreSettings()).transaction() as db:
        return run_table(db, db.scalars(select(Run).filter_by(name=name)).one())


def column_of(table: ScoreTable, name: str) -> Column:
    """Whether or not it votes in that run."""
    [found] = {name, f"extra_{name}", f"held_out_{name}"} & table.columns.keys()
    return table.columns[found]


def stderr(column: Column) -> np.ndarray:
    return np.sqrt(KnownNoise.of(column).total)


def gain(column: Column, row: int, over: int) -> str:
    """With half the width of its paired 95% interval."""
    assert column.known.all()
    reach = Z_95 * np.sqrt(KnownNoise.of(column).of_difference(row, over))
    return "0" if row == over else f"{column.values[row] - column.values[over]:+.3f} ± {reach:.3f}"


def checkpoint_table(epochs: list[int], columns: dict[str, Column]) -> pandas.DataFrame:
    """Named so that `histopick select` gives each column the vote that it had in the run."""
    prefixes = dict.fromkeys(HELD_OUT, "held_out_")
    prefixes |= dict.fromkeys(["stain_stability", "patch_locality", "logistic_f1"], "extra_")
    table = {"epoch": epochs}
    for name, column in columns.items():
        table[header := prefixes.get(name, "") + name] = column.values
        if name in VOTING + HELD_OUT:
            table |= noise_columns(header, column.values, column.resampled, column.repeated)
    return pandas.DataFrame(table)


def encoder_table(names: list[str]) -> pandas.DataFrame:
    rows = {}
    for name in names:
        table = scores_of(f"heads-{name}")
        adam, logistic = (column_of(table, f"{head}_f1") for head in ("linear", "logistic"))
        rows[name] = {"adam_f1": adam.values[0], "logistic_f1": logistic.values[0]}
        rows[name]["adam_f1_stderr"] = stderr(adam)[0]
    return pandas.DataFrame.from_dict(rows, "index").rename_axis("encoder")


def peaks(epochs: list[int], columns: dict[str, Column]) -> pandas.DataFrame:
    rows, last = {}, len(epochs) - 1
    for name in VOTING + HELD_OUT + LABEL_FREE:
        values = columns[name].values
        better = {"alpha_req": -abs(values - 1), "patch_locality": -values}.get(name, values)
        best = int(better.argmax())
        rows[name] = {"first": values[0], "best": values[best], "at": epochs[best]}
        rows[name]["last"] = values[last]
        rows[name]["best over last"] = "" if name in LABEL_FREE else gain(columns[name], best, last)
    return pandas.DataFrame.from_dict(rows, "index").round(3)


def choices(selection: Selection, columns: dict[str, Column]) -> pandas.DataFrame:
    epochs = selection.table["epoch"]
    chosen = {"recommended": selection.recommended, "the paper's": selection.picks["all_round"]}
    rows, last = {}, len(epochs) - 1
    for title, pick in chosen.items():
        row = epochs.index(pick.epoch)
        rows[f"{title}: {pick.epoch}"] = {n: gain(columns[n], row, last) for n in HELD_OUT + VOTING}
    for average in selection.averages:
        own = scores_of(f"reference-{default_run_name(average.source)}")
        rows[average.source] = {
            name: gain(after_the_last(columns[name], column_of(own, name)), 1, 0)
            for name in HELD_OUT + VOTING
        }
    return pandas.DataFrame(rows)


def after_the_last(run: Column, model: Column) -> Column:
    """Put a model's score after the run's last. Under one protocol, their resamples are paired."""
    assert run.protocol == model.protocol
    values, resampled, repeated = (
        None if own is None else np.concatenate([own[..., -1:], other], axis=-1)
        for own, other in zip(
            *((c.values, c.resampled, c.repeated) for c in (run, model)), strict=True
        )
    )
    noise = noise_columns("", values, resampled, repeated)
    return replace(
        run,
        values=values,
        stderr=noise[STDERR],
        paired=noise[PAIRED],
        correlation=noise[CORRELATION],
    )


def show(title: str, table: pandas.DataFrame) -> None:
    print(f"\n{title}\n{table.to_string()}")
