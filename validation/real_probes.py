"""The probes on real tiles: a trained encoder beside its random twin, and planted signals."""

import re
from pathlib import Path

import numpy as np
import pandas
import torch
from PIL import Image
from skimage.color import rgb2hed
from transformers import AutoConfig, AutoModel

import histopick
from tools.folders import KATHER, real_data, scratch_home
from tools.targets import report

MODEL, SHUFFLES = "facebook/dinov2-small", 5


def kather_tables(folder: Path) -> dict[str, Path]:
    """Each tile is a patient, whose hazard and measurement follow its amount of haematoxylin."""
    files, random = (
        sorted((real_data() / KATHER).absolute().rglob("*.tif")),
        np.random.default_rng(0),
    )
    stain = np.array([rgb2hed(np.asarray(Image.open(file)))[..., 0].mean() for file in files])
    signal = (stain - stain.mean()) / stain.std()
    event_at, censored_at = random.exponential(np.exp(-signal)), random.exponential(2, len(files))
    outcomes = pandas.DataFrame(
        {
            "amount": signal + random.normal(0, 0.5, len(files)),
            "time": np.ceil(20 * np.minimum(event_at, censored_at)),
            "event": (event_at < censored_at).astype(int),
        }
    )
    best = histopick.scores.concordance(outcomes.time, outcomes.event, signal)
    print(
        f"The signal itself has an r of {outcomes.amount.corr(pandas.Series(signal)):.3f} and a C "
        f"of {best:.3f}."
    )
    tiles = {"path": files, "label": [file.parent.name for file in files]}
    tiles["site"] = [re.search(r"HE-(\d+)", file.name)[1] for file in files]
    tables = {"planted": outcomes}
    tables |= {f"shuffled{n}": outcomes.sample(frac=1, random_state=n) for n in range(SHUFFLES)}
    for name, table in tables.items():
        table.assign(**tiles).to_csv(folder / f"{name}.csv", index=False)
    return {name: folder / f"{name}.csv" for name in tables}


def main() -> None:
    with scratch_home() as folder:
        tables = kather_tables(folder)
        benchmarks = {f"{m}:{m}": tables["planted"] for m in ("few_shot", "robustness")}
        benchmarks["monuseg:semantic"] = real_data() / "MoNuSeg"
        for name, table in tables.items():
            benchmarks |= {
                f"{name}_{method}:{method}": table for method in ("regression", "survival")
            }
        torch.manual_seed(0)
        AutoModel.from_config(AutoConfig.from_pretrained(MODEL)).save_pretrained(folder / "twin")
        scores = {}
        for run, model in (("trained", f"hf:{MODEL}"), ("random", folder / "twin")):
            config = {"regression": {"targets": ["amount"]}}
            # The outcomes are planted by tile, so a slide must not count as one patient.
            selection = histopick.evaluate(
                model, run, benchmarks=benchmarks, config=config, no_groups=True
            )
            scores[run] = selection.to_dataframe().iloc[0]
    print(pandas.DataFrame(scores).filter(regex="^(?!extra_.*worst)", axis=0).round(3).to_string())
    trained, twin = scores["trained"], scores["random"]
    for name in ("few_shot_f1", "robustness_ri", "monuseg_dice"):
        report(f"What training adds to {name}", [trained[name] - twin[name]], "", at_least=0.05)
    for name, chance in (("regression_pearson", 0), ("survival_cindex", 0.5)):
        report(
            f"Planted {name}, above chance",
            [trained[f"planted_{name}"] - chance],
            "",
            at_least=0.15,
        )
        shuffled = [abs(trained[f"shuffled{n}_{name}"] - chance) for n in range(SHUFFLES)]
        report(f"Shuffled {name}, away from chance", [max(shuffled)], "", at_most=0.1)


if __name__ == "__main__":
    main()
