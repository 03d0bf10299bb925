"""Times whole default trainings, saving after each: `python -m benchmarks.gpu_whole`."""

import argparse
import os
import tempfile
from pathlib import Path

import pandas as pd

from . import commands, graphs, scale, stored

GOWALLA = "lightgcn_gowalla"


def gowalla(folder):
    """The published split, or else a table of its size."""
    if source := graphs.published(GOWALLA):
        return source
    users, items = graphs.interactions(GOWALLA).edges()
    pd.DataFrame({"user": users, "item": items}).to_csv(table := folder / "small.csv", index=False)
    return table


def large_log(folder):
    scale.write_table(table := folder / "large.csv", scale.EDGES)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda")
    options, found = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = name  # so that the first run has to check the kernels
        found['python -c "import torch"'] = commands.python("-c", "import torch", repeats=3)
        plan = {"Gowalla, with the first-use check": gowalla, "Gowalla": gowalla}
        plan["20 million rows with times"] = large_log
        for number, (case, source) in enumerate(plan.items()):
            settings = f"--device={options.device}", f"--out={folder}/run{number}"
            found[case] = commands.disen_ops("train", "dccf", source(folder), *settings)
            stored.write(options.out, found)
            print(case, found[case], flush=True)


if __name__ == "__main__":
    main()
