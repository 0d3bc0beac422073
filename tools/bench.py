"""Run one benchmark, write its figures to `.bench/MODULE.json`, and exit with 1 on a miss.

Usage: python -m tools.bench MODULE [ARGUMENT ...]
"""

import runpy
import sys

from pydantic import TypeAdapter

from tools.folders import kept_folder
from tools.targets import Figure, reported


def main() -> None:
    del sys.argv[0]  # the benchmark reads its own arguments
    module = sys.argv[0]
    file = kept_folder() / f"{module}.json"
    file.unlink(missing_ok=True)  # a crash must not leave an earlier run's figures
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    if not reported:
        sys.exit(f"{module} held no figure to a target.")
    file.write_bytes(TypeAdapter(list[Figure]).dump_json(reported, indent=2))
    if missed := sum(not figure.met for figure in reported):
        sys.exit(f"{module} missed {missed} of its {len(reported)} targets.")


if __name__ == "__main__":
    main()
