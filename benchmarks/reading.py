"""A CSV file to a graph, beside pandas: `python benchmarks/reading.py [ROWS ...]`.

Each reading has a process of its own, so that its peak memory can be told. Put another checkout
first on PYTHONPATH to measure that one.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import scipy.sparse

from disen_ops.data.loading import load_split
from disen_ops.data.options import DataOptions


def write(path, rows):
    """Text ids with heavy-tailed degrees, a rating and a time."""
    draw = np.random.default_rng(0)

    def ids(prefix, count):
        names = pa.array([f"{prefix}{n}" for n in draw.permutation(count)])
        return names.take((count * draw.random(rows) ** 2).astype(np.int64))

    columns = {
        "user": ids("u", rows // 20),
        "item": ids("i", rows // 50),
        "rating": draw.integers(1, 6, rows),
        "timestamp": draw.integers(1_500_000_000, 1_700_000_000, rows),
    }
    plain = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
    pyarrow.csv.write_csv(pa.table(columns), path, plain)


def ours(path):
    return load_split(path, DataOptions(valid_share=0, test_share=0)).train.num_edges


def ours_split(path):
    split = load_split(path)
    return split.train.num_edges + split.valid.num_edges + split.test.num_edges


def with_pandas(path, engine):
    """Sorted ids and the matrix with its transpose, as we give. It checks nothing."""
    table = pd.read_csv(path, dtype=str, engine=engine, usecols=["user", "item"])
    codes = [table[name].str.strip().factorize(sort=True)[0] for name in table]
    return scipy.sparse.csr_array((np.ones(len(table), np.float32), codes)).tocsc().nnz


READERS = {
    "disen_ops": ours,
    "disen_ops, with the default split": ours_split,
    "pandas, pyarrow engine": lambda path: with_pandas(path, "pyarrow"),
    "pandas, C engine": lambda path: with_pandas(path, "c"),
}


def measure(reader, path, repeats):
    """The best time, and the peak memory above that of the imports."""
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far

    def peak():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1e3

    before, seconds, megabytes = peak(), [], []
    for _ in range(repeats):
        start, edges = time.perf_counter(), READERS[reader](Path(path))
        seconds.append(time.perf_counter() - start)
        megabytes.append(peak() - before)
    return {"seconds": round(min(seconds), 3), "MB": round(megabytes[0]), "edges": edges}


def main(sizes):
    with tempfile.TemporaryDirectory() as folder:
        for rows in sizes:
            write(path := f"{folder}/events.csv", rows)
            for reader in READERS:
                repeats = str(5 if rows <= 2_000_000 else 1)
                command = [sys.executable, __file__, "--one", reader, path, repeats]
                result = json.loads(subprocess.check_output(command))
                print(json.dumps({"rows": rows, "reader": reader} | result), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3], int(sys.argv[4]))))
    else:
        main([int(rows) for rows in sys.argv[1:]] or [1_000_000, 20_000_000])
