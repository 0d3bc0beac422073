"""What the probes add to a checkpoint, and the robustness index beside scikit-learn."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import histopick
from perf.sweep import TILES, new_checkpoint
from perf.timing import ratios, seconds
from tools.fixtures.miniatures import write_class_folders
from tools.folders import scratch_home
from tools.targets import report

ROUNDS, GENES = 3, 50


def added_time() -> None:
    with scratch_home() as folder, histopick.Client() as client:
        tiles = write_class_folders(folder / "tiles", dict.fromkeys("abcdefgh", TILES // 8))
        files, random = sorted(tiles.rglob("*.png")), np.random.default_rng(0)
        columns = {"path": files, "label": [file.parent.name for file in files]}
        columns |= {"patient": np.arange(TILES) % 40, "site": np.arange(TILES) % 4}
        columns |= {f"gene{n}": random.normal(size=TILES) for n in range(GENES)}
        pandas.DataFrame(columns).to_csv(table := folder / "tiles.csv", index=False)
        probes = {f"{name}:{name}": table for name in ("robustness", "few_shot", "regression")}
        plain, probed = client.run("plain"), client.run("probed")
        ranks, config = ["rankme", "alpha_req"], {"floor": False}
        plain.set_suite(table, {"tiles": table}, rank_metrics=ranks, config=config)
        probed.set_suite(benchmarks=probes, config=config)

        def share(file: Path) -> float:
            """The second run finds the first's embeddings."""
            first, second = (
                seconds(lambda run=run: (run.log_checkpoint(file), run.wait()))
                for run in (plain, probed)
            )
            assert None not in probed.metrics()["regression_pearson"]
            print(f"    ({second:.3g} s and {first:.3g} s)")
            return 100 * second / first

        share(new_checkpoint(folder))  # which warms the worker
        shares = [share(new_checkpoint(folder)) for _ in range(ROUNDS)]
    report("Robustness, few-shot and regression add to a ViT-S checkpoint", shares, "%", at_most=10)


def robustness_index() -> None:
    random, count = np.random.default_rng(0), 20_000
    features = random.normal(size=(count, 384)).astype(np.float32)
    labels, sites, slides = random.integers([[4], [5], [200]], size=(3, count))

    def ours() -> None:
        histopick.scores.robustness_index(features, labels, sites, slides)

    def neighbours() -> None:
        NearestNeighbors(n_neighbors=11).fit(normalize(features)).kneighbors()

    report(
        "The index of 20,000 tiles, over scikit-learn's neighbours",
        ratios(ours, neighbours, ROUNDS),
        at_most=1,
    )
    tracemalloc.start()
    ours()
    report("Its peak memory", [tracemalloc.get_traced_memory()[1] / 1e9], " GB", at_most=1)
    tracemalloc.stop()


if __name__ == "__main__":
    robustness_index()
    added_time()
