"""Times whole default trainings, saving after each: `python -m benchmarks.gpu_whole`."""

import argparse
import json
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
        found['python -c "import torch"'] = commands.python("-c", "import torch")
        plan = {"Gowalla, with the first-use check": gowalla, "Gowalla": gowalla}
        plan["20 million rows with times"] = large_log
        for number, (case, source) in enumerate(plan.items()):
            run = folder / f"run{number}"
            settings = f"--device={options.device}", f"--out={run}"
            found[case] = commands.disen_ops("train", "dccf", source(folder), *settings)
            metrics = json.loads((run / "metrics.json").read_text())
            found[case]["model_recall"] = metrics["test"]["recall@20"]
            found[case]["blend_recall"] = metrics["blend"]["test"]["recall@20"]
            stored.write(options.out, found)
            print(case, found[case], flush=True)


if __name__ == "__main__":
    main()
