import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import disen_ops
from disen_ops import backends
from disen_ops.common import stamps
from tests.processes import python
from tests.samples import FILMS

SMALL = ["--set", "dim=8", "--set", "batch_size=512"]


def test_from_a_file_to_recommendations(cli):
    summary = json.loads(cli("data", "films.csv", "--json")[1])
    assert [summary[n] for n in ("users", "items", "interactions")] == [*FILMS.nunique(), 3_000]
    status, out, _ = cli("train", "dccf", "films.csv", "--out", "run", "--epochs", "2", *SMALL)
    assert status == 0
    assert all(method in out for method in ("popularity", "walk", "dccf", "blend"))
    Path("films.csv").unlink()

    _, out, err = cli("recommend", "run", "--user", "0108", "--user", "nobody", "-k", "2")
    assert [line.split(",")[:2] for line in out.splitlines()] == [
        ["user", "rank"],
        ["0108", "1"],
        ["0108", "2"],
        ["nobody", "1"],
        ["nobody", "2"],
    ]
    assert "'nobody': unknown or with no training history, so these are popular" in err
    Path("users.txt").write_text("0108\r\n\r\nnobody\r\n", "utf-8-sig")
    assert cli("recommend", "run", "--users", "users.txt", "-k", "2")[1] == out
    assert (
        len(cli("recommend", "run", "--all", "-k", "3")[1].splitlines()) == 1 + 3 * summary["users"]
    )
    assert cli("recommend", "run", "--item", "@x")[1].count("\nnew,") == 10
    assert (
        json.loads(cli("evaluate", "run", "--using", "model")[1])["test"]
        == json.loads(Path("run/metrics.json").read_text())["test"]
    )
    assert all(
        Path(path).exists()
        for command in ("export", "report")
        for path in cli(command, "run")[1].split()
    )


def test_two_domains(cli):
    status, _, err = cli(
        "train", "disco", "films.csv", "books.csv", "--out", "run", "--epochs", "1", *SMALL
    )
    assert (status, "walk diagonal" in err) == (0, True)
    assert list(json.loads(Path("run/metrics.json").read_text())["test"]) == ["films", "books"]
    assert cli("recommend", "run", "--user", "108", "--domain", "books")[1].count(",book") == 10


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train dccf missing.csv --out run", "missing.csv is not a file"),
        ("train dccf films.csv --out run --set dim", "KEY=VALUE"),
        ("train dccf films.csv --out run --set seed=1", "no setting 'seed'"),
        ("train dccf films.csv --out run --set layers=-1", "layers must be"),
        ("train dccf films.csv --out run --preset fast", "rlmrec, paper"),
        ("train dccf films.csv --out run --device tpu", "cannot use the device 'tpu'"),
        ("train dccf films.csv --out run --seed -1", "seed must be"),
        ("train dccf films.csv --out run --split sometimes", "split must be one of"),
        ("train dccf films.csv --out books.csv", "books.csv"),
        ("train dccf films.csv --out run --set learning_rate=1e30", "non-finite"),
        ("train disco films.csv --out run", "needs two domains"),
        ("recommend . --user 1", "is not a run"),
        ("recommend .", "say who to recommend for"),
        ("data .", "has no training file"),
    ],
)
def test_a_mistake_is_one_line(cli, command, message):
    status, out, _ = cli(*command.split())
    assert status.startswith("error: ")
    assert message in status
    assert "\n" not in status
    assert not out


@pytest.mark.long
@pytest.mark.parametrize("stop", ["interrupt", "kill"])
def test_a_killed_run_resumes_to_the_same_bits(cli, stop):
    if is_interrupt := stop == "interrupt":
        if sys.platform == "win32":
            pytest.skip("Ctrl-C would reach every process of the console")
        heed = functools.partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    command = [
        "train",
        "dccf",
        "films.csv",
        "--epochs",
        "25",
        "--set",
        "patience=0",
        *SMALL,
        "--out",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "disen_ops", *command, "broken"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed if is_interrupt else None,
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch   2"))
        process.send_signal(signal.SIGINT) if is_interrupt else process.kill()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert (
        cli("train", "dccf", "films.csv", "--out", "broken", "--resume")[0]
        == cli(*command, "whole")[0]
        == 0
    )
    for name in ("metrics.json", "data.safetensors"):
        assert Path("broken", name).read_bytes() == Path("whole", name).read_bytes()
    ends = (disen_ops.load(run).model.state_dict() for run in ("broken", "whole"))
    assert all(a.equal(b) for a, b in zip(*(end.values() for end in ends), strict=True))


@pytest.mark.long
def test_doctor(cli):
    status, out, _ = cli("doctor")
    assert (status, out.count(" cpu  ok ")) == (0, len(backends.choices("cpu")))


@pytest.mark.long
def test_demo(cli):
    status, out, _ = cli("demo")
    assert status == 0
    assert all(word in out for word in ("dccf", "disco", "popularity", "suggests", "x faster"))


def test_importing_loads_only_torch_and_the_ops():
    heavy = "pyarrow", "scipy", "typer", "rich", "torch._dynamo", "disen_ops.models", "models"
    loaded = f"[m for m in {heavy} if m in sys.modules]"
    code = f"import sys, disen_ops; print({loaded}, disen_ops.native.library.current_isa())"
    assert (
        python("-c", code, env=os.environ | {"DISEN_OPS_ISA": "baseline"}).stdout == "[] baseline\n"
    )


@pytest.mark.long
@pytest.mark.parametrize("content", [None, b"not a library"])
def test_without_the_native_library(tmp_path, content):
    shutil.copytree(
        Path(disen_ops.__file__).parent,
        tmp_path / "disen_ops",
        ignore=shutil.ignore_patterns("*.so", "*.pyd"),
    )
    if content:
        (tmp_path / "disen_ops" / stamps.CPU_LIBRARY).write_bytes(content)
    code = (
        "import sys\n"
        "sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
        "from disen_ops import native\n"
        "from disen_ops.backends import selfcheck\n"
        "print(native.library, max(selfcheck.relative_errors().values()) < 1e-4)"
    )
    result = python("-W", "always::RuntimeWarning", "-c", code, cwd=tmp_path)
    assert result.stdout == "None True\n"
    assert result.stderr.count("pip install -e .") == 1


@pytest.mark.long
def test_reading_loads_no_pandas_even_for_nanoseconds(tmp_path):
    times = pd.to_datetime(1_700_000_000 * 10**9 + FILMS.index * 86_400_000_000_001)
    FILMS.assign(time=times).to_parquet(file := tmp_path / "films.parquet")
    arguments = "data", file, "--where", "time>2023-12-01"
    result = python("-X", "importtime", "-m", "disen_ops", *arguments)
    assert "filtered out" in result.stdout
    assert "pandas.core" not in result.stderr
