"""Where tables come from, and what reading leaves alone."""

import dataclasses
import io
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch

from disen_ops.data.loading import load_data, load_domains
from disen_ops.data.options import DataOptions
from disen_ops.data.read import delimited
from disen_ops.data.read import text as text_module
from disen_ops.data.split import PARTS
from tests.data.tables import (
    FRAME,
    PACKERS,
    PAIRS,
    asks,
    folder_of,
    lines,
    load,
    named,
    saved,
    told,
    workbook,
    zipped,
)

CSV = lines("{u},{i},{r},{t}", "user,item,rating,timestamp\n").encode()


FILES = {
    "csv": CSV,
    **{name: pack(CSV) for name, pack in PACKERS.items()},
    "Parquet": FRAME.to_parquet(),
    "Feather": saved(FRAME.to_feather),
    "xlsx": workbook(notes=pd.DataFrame({"Exported": ["today"]}), events=FRAME.astype(int)),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_and_a_pipe_of_each_format(tmp_path, monkeypatch, kind):
    (tmp_path / "file").write_bytes(FILES[kind])
    sources = [tmp_path / "file", "-"]
    if hasattr(os, "mkfifo"):
        os.mkfifo(pipe := tmp_path / "pipe")
        threading.Thread(target=pipe.write_bytes, args=[FILES[kind]], daemon=True).start()
        sources.append(pipe)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILES[kind])))
    for source in sources:
        assert named(load_data(source)) == set(PAIRS)


@pytest.mark.parametrize("kind", list(FILES)[1:])
def test_a_file_that_is_cut_short(tmp_path, kind):
    (tmp_path / "file").write_bytes(FILES[kind][:-30])
    with asks("is a damaged"):
        load(tmp_path / "file")


def test_several_tables_in_one_file(tmp_path):
    folder_of(tmp_path, a=zipped(CSV, CSV), b=workbook(one=FRAME, two=FRAME[:5]))
    with asks("zip archive of 2 files"):
        load(tmp_path / "a")
    with asks("--sheet"):
        load(tmp_path / "b")
    assert named(load(tmp_path / "b", sheet="two")) == set(PAIRS[:5])


def test_a_table_in_pieces(tmp_path):
    pieces = {"part-0.snappy.parquet": FRAME[:20], "part-1.parquet": FRAME[20:].astype(int)}
    files = {name: frame.to_parquet() for name, frame in pieces.items()}
    folder = folder_of(tmp_path / "spark", _SUCCESS="", **files, **{".part-0.crc": "x"})
    assert named(load(folder)) == named(load(f"{folder}/*.parquet")) == set(PAIRS)
    with asks("no file matches"):
        load(f"{folder}/*.csv")


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "validate.csv", "test.txt"),
        ("shop.train.inter", "shop.valid.inter", "shop.test.inter"),
        ("train_data.csv", "val_data.csv", "test_data.csv"),
        ("train-00000-of-00001.csv", "dev.tsv", "Test.CSV"),
    ],
)
def test_the_names_of_parts(tmp_path, names):
    parts = FRAME[:40], FRAME[40:50], FRAME[50:]
    files = {name: part.to_csv(index=False) for name, part in zip(names, parts, strict=True)}
    split = load(folder_of(tmp_path, **files))
    assert [split.part(part).num_edges for part in PARTS] == [40, 10, 10]


def test_a_part_that_is_not_read_is_told(tmp_path):
    assert "test_v2.csv" in told(load(folder_of(tmp_path, train__csv=CSV, test_v2__csv=CSV)))


@pytest.mark.parametrize("end", ["\n", "\r"])
@pytest.mark.parametrize(
    "train", ["{u} {i}", "{u} {i} {r}", "{u} {i} {r} 17", "{u}\t{i}\t{r}\t{t}"]
)
def test_ratings_never_become_items(tmp_path, train, end):
    test = "1 200 4\n1 201 3\n2 200 5\n"
    split = load(folder_of(tmp_path, train__txt=lines(train).replace("\n", end), test__txt=test))
    assert named(split, split.train) == set(PAIRS)
    assert named(split, split.test) == {("1", "200"), ("1", "201"), ("2", "200")}


def test_a_part_that_could_be_lists_or_triples(tmp_path):
    folder_of(tmp_path, train__txt=lines("{u} {i}"), test__txt="1 200 4\n2 200 5\n")
    with asks("--layout table or --layout lists"):
        load(tmp_path)
    assert [load(tmp_path, layout=way).test.num_edges for way in ("table", "lists")] == [2, 4]


@pytest.mark.parametrize(("ending", "header"), [("txt", ""), ("csv", "user item\n")])
def test_what_is_trained_on_is_not_tested(tmp_path, ending, header):
    files = {f"train.{ending}": "1 5\n1 6\n", f"test.{ending}": "1 5\n1 7\n1 7\n"}
    split = load(folder_of(tmp_path, **{name: header + rows for name, rows in files.items()}))
    assert named(split, split.test) == {("1", "7")}
    assert split.protocol["dropped"] == {"repeated": 1, "in test but also in train": 1}


def test_options_mean_the_same_in_a_folder(tmp_path):
    frame = pd.read_csv(io.BytesIO(CSV))
    parts = {"train.csv": frame[::2], "test.csv": frame[1::2]}
    folder_of(tmp_path, **{name: part.to_csv(index=False) for name, part in parts.items()})
    options = {"min_rating": 2, "where": "user!=3", "min_item_interactions": 2}
    one, other = (load(source, weight_column="rating", **options) for source in (tmp_path, frame))
    assert (named(one), one.protocol["dropped"]) == (named(other), other.protocol["dropped"])
    assert len({sum(s.part(part).weight.sum().item() for part in PARTS) for s in (one, other)}) == 1


def test_weights_add_and_are_kept():
    frame = pd.concat([FRAME.assign(n=2.5), FRAME[:1].assign(n=1), FRAME[:2].assign(n=[0, None])])
    split = load(frame, weight_column="n", valid_share=0).with_validation(0)
    weights = torch.cat([split.part(part).weight for part in PARTS])
    assert sorted(weights.tolist()) == [2.5] * 59 + [3.5]
    assert split.protocol["dropped"] == {"no weight": 1, "weight of 0": 1, "repeated": 1}
    ones, plain = load(FRAME.assign(n=1), weight_column="n"), load(frame)
    assert ones.fingerprint() == plain.fingerprint() != load(frame, weight_column="n").fingerprint()
    two = load_domains(frame, frame, DataOptions(weight_column="n"))
    assert two.direction(0).train.weight.min() == 2.5
    for bad in (-1, "many", "1,000", np.inf):
        with asks(r"--where|--decimal"):
            load(FRAME.assign(n=bad), weight_column="n")


@pytest.mark.parametrize("ties", [1, 1000])
def test_each_users_latest_can_be_held_out(ties):
    draw = np.random.default_rng(0)
    users = np.minimum(draw.zipf(1.3, 150_000), 9000)
    frame = pd.DataFrame(
        {"user": users, "item": range(150_000), "ts": draw.permutation(150_000) // ties}
    )
    split = load(frame, split="latest", valid_share=0.2)
    part_of = {
        int(item): n
        for n, p in enumerate(PARTS)
        for item in np.array(split.item_ids)[split.part(p).cols]
    }
    frame = frame.assign(part=frame.item.map(part_of)).sort_values(["user", "ts", "part"])
    assert (frame.groupby("user").part.diff().dropna() >= 0).all()
    assert split.train.degrees().min() >= 1
    assert frame.part.value_counts(normalize=True).tolist() == pytest.approx(
        [0.7, 0.2, 0.1], abs=0.01
    )


def test_a_repeated_pair_happens_when_it_first_does():
    frame = pd.DataFrame({"user": 1, "item": list("aaabbcc"), "ts": [9, 1, 8, 2, 7, 6, 3]})
    split = load(frame, split="leave-one-out")
    assert [named(split, split.part(part)) for part in PARTS] == [{("1", i)} for i in "abc"]


def test_a_row_with_no_time_trains():
    frame = FRAME.assign(date=pd.to_datetime([None, *range(59)], unit="D"))
    split = load(frame, test_share=0.7)
    assert (named(split), named(split, split.train) >= {PAIRS[0]}) == (set(PAIRS), True)


def test_zones_and_fractions_of_seconds():
    times = ["2021-03-04 12:00:00.25 UTC", "2021-03-04T13:00:00.5+01:00", "2021-3-4 6:31 AM-05:30"]
    frame = pd.DataFrame({"user": 1, "item": list("abc"), "time": times})
    split = load(frame, split="leave-one-out")
    assert [named(split, split.part(part)) for part in PARTS] == [{("1", i)} for i in "abc"]


GIVEN = {
    "user_column": "user",
    "time_column": "timestamp",
    "weight_column": "rating",
    "where": "user=1",
    "encoding": "utf-8",
    "sheet": "a",
    "delimiter": ",",
    "min_rating": 2,
    "min_user_interactions": 2,
    "split": "time",
    "test_share": 0.1,
    "cold_share": 0.5,
}


@pytest.mark.parametrize(
    ("source", "applied"),
    [
        ("split", ""),
        ("two splits", ""),
        ("matrix", "min_rating min_user_interactions test_share"),
        ("lists", "encoding min_user_interactions"),
        (
            "frame",
            " ".join(sorted(set(GIVEN) - {"encoding", "sheet", "delimiter", "cold_share"})),
        ),
    ],
)
def test_an_option_is_applied_or_refused(tmp_path, source, applied):
    data = {
        "split": load(FRAME),
        "two splits": load_domains(FRAME, FRAME),
        "matrix": scipy.sparse.csr_array(np.full((4, 4), 3)),
        "lists": folder_of(tmp_path, train__txt="0 1 2 3\n1 2\n2 1 0\n"),
        "frame": pd.read_csv(io.BytesIO(CSV)),
    }[source]
    load_data(data, options=DataOptions(split="random", dislikes="keep"))
    for name, value in GIVEN.items():
        if name in applied.split():
            load_data(data, options=DataOptions(**{name: value}))
        else:
            with asks("--" + name.replace("_", "-")):
                load_data(data, options=DataOptions(**{name: value}))


def test_leave_one_out_with_shares():
    for zeros, sizes in (
        (["valid"], [48, 0, 12]),
        (["test"], [48, 12, 0]),
        (PARTS[1:], [60, 0, 0]),
    ):
        split = load(FRAME, split="leave-one-out", **{f"{part}_share": 0 for part in zeros})
        assert [split.part(part).num_edges for part in PARTS] == sizes
    for share in (0.1, 0.3):
        with asks("--test-share does not apply"):
            load(FRAME, split="leave-one-out", test_share=share)


def test_options_are_plain_values():
    options = DataOptions(
        test_share=np.float32(0.25),
        min_user_interactions=np.int64(2),
        user_column=np.int8(1),
        split=np.str_("time"),
        where=["a=b"],
    )
    assert DataOptions(**json.loads(json.dumps(options.changed()))) == options
    assert all(field.metadata["help"] for field in dataclasses.fields(options))
    for bad in (
        {"min_rating": np.nan},
        {"min_user_interactions": 1.5},
        {"where": "a"},
        {"encoding": "x"},
    ):
        with asks(r"^--"):
            DataOptions(**bad)


@pytest.mark.parametrize("split", [None, "random", "leave-one-out", "time"])
def test_the_hosts_settings_neither_matter_nor_change(split):
    frame = pd.read_csv(io.BytesIO(CSV))

    def prints():
        one = load(frame, split=split, weight_column="rating")
        return one.fingerprint(), load_domains(frame, frame).summary()["fingerprint"]

    def state():
        numpys = np.random.get_state()[1:3]  # noqa: NPY002
        return torch.get_rng_state().tolist(), numpys[0].tolist(), numpys[1], pa.cpu_count()

    before, expected = state(), prints()
    torch.set_default_dtype(torch.float64)
    try:
        assert prints() == expected
    finally:
        torch.set_default_dtype(torch.float32)
    assert state() == before


def test_no_more_threads_parse_than_torch_has(tmp_path, monkeypatch, threads):
    workers, parse = set(), delimited.pyarrow.csv.read_csv

    def watched(source, reading, *others):
        assert not reading.use_threads
        workers.add(threading.get_ident())
        return parse(source, reading, *others)

    monkeypatch.setattr(delimited.pyarrow.csv, "read_csv", watched)
    monkeypatch.setattr(text_module, "BLOCK", 32)
    load(folder_of(tmp_path, a=CSV) / "a")
    assert 1 <= len(workers) <= threads


READER = """
import resource, signal, sys
signal.alarm(60)
signal.signal(signal.SIGINT, signal.default_int_handler)
from disen_ops.data.loading import load_split
load_split(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # as good as a full disk
for source in sys.argv[2:]:
    print("ready", flush=True)
    try:
        load_split(source)
    except (KeyboardInterrupt, MemoryError) as error:
        print("interrupted" if type(error) is KeyboardInterrupt else "no memory", flush=True)
    resource.setrlimit(resource.RLIMIT_DATA, (100 << 20, -1))
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits and signals")
def test_an_interrupt_and_a_memory_limit_while_reading(tmp_path):
    rows = CSV + CSV.partition(b"\n")[2] * 10_000
    folder_of(tmp_path, small=CSV, large=rows * 3)
    (spare := tmp_path / "spare").mkdir()
    command = [sys.executable, "-c", READER, tmp_path / "small", "-", tmp_path / "large"]
    settings = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(spare)}, **settings) as reader:
        assert reader.stdout.readline() == b"ready\n"
        reader.stdin.write(rows)
        reader.stdin.flush()
        assert not list(spare.iterdir())  # so not even a kill leaves a copy
        reader.send_signal(signal.SIGINT)
        assert reader.communicate()[0] == b"interrupted\nready\nno memory\n"
