"""Users' own tables, as people really save them."""

import csv
import gzip
import io
import json
import sys

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from disen_ops.data.loading import load_split
from disen_ops.data.options import DataOptions
from tests.data.tables import (
    asks,
    named,
)

ROWS = [
    ("0108", "NA", 5, "2020-01-13"),
    ("108", "O'Neil's", 4.5, "2020-02-01"),
    ("0108", "9007199254740993", 1, "2020-01-02"),
    ("0108", "Amélie, l'été", 4, "2020-03-04"),
    ("108", 'a "b"; c', 2, "2020-01-05"),
    ("null", "NA", 3, "2021-12-25"),
]
HEADER = ("user_id", "item_id", "rating", "date")
EXPECTED = {row[:2] for row in ROWS}


def text(rows=ROWS, header=HEADER, **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(
        [header, *rows] if header else rows
    )
    return file.getvalue()


SAVED = {
    "bom and crlf": text(lineterminator="\r\n").encode("utf-8-sig"),
    "cr": text(lineterminator="\r"),
    "mixed line ends": text().replace("\n", "\r\n", 2),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "windows-1252": text().encode("cp1252"),
    "semicolons": text(delimiter=";").replace("4.5", "4,5"),
    "pipes": text(delimiter="|"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "title rows": "User item export,,,\nsep=,\n\n" + text(),
    "blank rows": text().replace("\n", "\n\n,,,\n"),
    "no last line end": text().rstrip(),
    "header case": text(header=(" User ID", "ITEM-ID", "Rating", "Date")),
    "trailing delimiter": text().replace("\n", ",\n"),
    "other order": text([row[::-1] for row in ROWS[::-1]], HEADER[::-1]),
    "repeated events": text(ROWS * 3),
    "two files joined": text(ROWS[:3]) + text(ROWS[3:]),
    "short rows": text([row[:2] for row in ROWS]),
    "notes that span lines": text([(*row, "one\ntwo") for row in ROWS], (*HEADER, "note")),
    "a total": text() + "Total,,19.5,\n",
    "no header": text(header=None),
    "gzip": gzip.compress(text().encode()),
    "recbole": text(
        [(r[1], r[3], r[0]) for r in ROWS],
        ("item_id:token", "timestamp:float", "user_id:token"),
        delimiter="\t",
    ),
    "json lines": "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in ROWS),
    "json array": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=1),
}


@pytest.mark.parametrize("way", SAVED)
def test_gives_the_clean_result(read, way):
    assert named(read(SAVED[way])) == EXPECTED
    one, other = (read(content, split="random") for content in (SAVED[way], text()))
    assert one.fingerprint() == other.fingerprint()


@pytest.mark.parametrize(
    "name", ["x[1].csv", "user_id=z/it's *.csv", "x[1].parquet", "user_id=z/a.parquet"]
)
def test_a_path_is_only_a_path(read, name):
    if "*" in name and sys.platform == "win32":
        pytest.skip("Windows allows no * in a name")
    read(text(ROWS[:1]), "x1.csv")
    content = pd.DataFrame(ROWS, columns=HEADER).to_parquet() if "parquet" in name else text()
    assert named(read(content, name)) == EXPECTED


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_data_frames(make):
    columns = {name: [row[place] for row in ROWS] for place, name in enumerate(HEADER[:2])}
    assert named(load_split(make(columns))) == EXPECTED


def test_numeric_ids_in_a_frame():
    split = load_split(pd.DataFrame({"user": [2**53 + 1, 5, 6], "item": [7, None, 8]}))
    assert named(split) == {(str(2**53 + 1), "7"), ("6", "8")}
    assert split.protocol["dropped"] == {"no item": 1}
    with asks("may have been rounded"):
        load_split(pd.DataFrame({"user": [2.0**60], "item": [1]}))


ids = st.text(
    st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" ,;\t\"'"),
    min_size=1,
    max_size=6,
)


@given(st.lists(st.tuples(ids, ids), min_size=1, max_size=12), st.sampled_from(",;\t"))
def test_any_ids_come_back_as_written(read, rows, delimiter):
    rows = [(f"u{user}u", f"{item}i".strip()) for user, item in rows]
    assert named(read(text(rows, HEADER[:2], delimiter=delimiter))) == set(rows)


@pytest.mark.parametrize(
    ("name", "content", "user", "item"),
    [
        ("u.data", "196\t242\t3\t881250949\n186\t302\t1\t891717742\n", "196", "242"),
        ("ratings.dat", "1::1193::5::978300760\n1::661::1::978302109\n", "1", "1193"),
        (
            "ratings.csv",
            "userId,movieId,rating,timestamp\n1,31,3.5,1260759144\n1,9,1,1260759179\n",
            "1",
            "31",
        ),
        (
            "2014.csv",
            "A2SUAM1J3GNN3B,0000013714,5.0,1252800000\nAH2L9G3DQHHAJ,B00004,1.0,1252800001\n",
            "A2SUAM1J3GNN3B",
            "0000013714",
        ),
        (
            "2018.csv",
            "0000013714,A2SUAM1J3GNN3B,5.0,1252800000\nB00004TKVY,AH2L9G3DQHHAJ,1.0,1252800001\n",
            "A2SUAM1J3GNN3B",
            "0000013714",
        ),
        (
            "2023.csv",
            "user_id,asin,parent_asin,rating,timestamp\nAG,B1,0451,5.0,1588687728923\nAG,B2,04,1.0,1588687728924\n",
            "AG",
            "0451",
        ),
        (
            "2014.json",
            '{"reviewerID": 12345678901234567890123, "asin": "007", "overall": 5.0,'
            ' "unixReviewTime": 9}\n'
            '{"reviewerID": 1, "asin": "7", "overall": 1, "unixReviewTime": 9}\n',
            "12345678901234567890123",
            "007",
        ),
        ("selfrec.txt", "ann x 4\nann y 1\n", "ann", "x"),
    ],
    ids=lambda value: value[:11],
)
def test_known_sources(read, name, content, user, item):
    split = read(content, name, min_rating=3, split="random" if "selfrec" in name else "time")
    assert named(split) == {(user, item)}
    assert split.protocol["dropped"] == {"rating below the minimum": 1}


def test_dropped_rows_are_counted_by_reason(read):
    split = read(text() + ",x,1,\nu,,1,\n,,,\n108,NA,1,2,3\n108,NA,1,2,3,4,5,6,7\nnull,NA,3,\n")
    assert named(split) == EXPECTED
    assert split.protocol["dropped"] == {
        "no user": 1,
        "no item": 1,
        "blank": 1,
        "too many fields": 2,
        "repeated": 1,
    }


def test_columns_by_name_or_position(read):
    assert named(read("who,what\na,b\n", user_column="WHO", item_column="what")) == {("a", "b")}
    assert named(read("a,b\nc,d\n", user_column="2", item_column="1")) == {("b", "a"), ("d", "c")}
    assert named(read("user,item\na,b\n", user_column="2", item_column="1")) == {("b", "a")}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\nc,d\n", {}, "cannot tell whether .* is a header.*--user-column"),
        (
            "who,what,n\na,b,1\n",
            {},
            "no user column among 'who', 'what', 'n'; choose with --user-column",
        ),
        ("user_id,customer_id,item\n1,2,3\n", {}, "could be 'user_id' .* or 'customer_id'"),
        (text(), {"time_column": "when"}, "no column 'when'"),
        ("user,item\n1,2\n", {"split": "time"}, "no time column"),
        ("user,item\n", {}, "no usable rows"),
        ("\n\n", {}, "is empty"),
        ("user\n1\n", {}, "one column"),
        ('user,item\n1,"2\n3,4\n5,6\n', {}, "unmatched quote"),
        ('user,item\n1,"2\n3,4"\n5,6\n', {}, "unmatched quote"),
        ("user,item\n1.23457E+17,4\n", {}, "rounded by a spreadsheet"),
        ("user,item\n" + "1,a, b\n" * 5 + "1,c\n", {}, "put quotes around"),
        (b"PK\x03\x04rest", {}, "damaged zip"),
        (gzip.compress(text().encode())[:-20], {}, "damaged gzip"),
        ('{"user": 1, "item": 2}\n{"user": \n', {}, "Malformed JSON"),
        (
            "user,item,date\n1,2,01/02/20\n1,3,03/02/20\n",
            {"split": "time"},
            "could be %d/%m/%y or %m/%d/%y; choose with --time-format",
        ),
        (
            "user,item,date\n1,2,2020-01-01\n1,3,soon\n",
            {"split": "time"},
            "cannot read the time 'soon'",
        ),
        (text(), {"min_item_interactions": 5}, "leave nothing"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_the_message_names_the_cause(read, content, options, message):
    with asks(message):
        read(content, **options)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%d-%b-%y",
        "%B %d, %Y",
        "%Y%m%d",
    ],
)
def test_date_spellings(read, spelling):
    rows = [(*row[:3], pd.Timestamp(row[3]).strftime(spelling)) for row in ROWS]
    split = read(text(rows), split="leave-one-out")
    assert named(split, split.test) == {ROWS[3][:2]}
    assert named(split, split.valid) == {ROWS[0][:2]}


def test_an_ambiguous_date_follows_the_option(read):
    content = "user,item,date\n1,a,01/03/20\n1,b,02/02/20\n1,c,03/01/20\n"
    for spelling, last in (("%d/%m/%y", "a"), ("%m/%d/%y", "c")):
        split = read(content, split="leave-one-out", time_format=spelling)
        assert named(split, split.test) == {("1", last)}


GRID = [(user, item, 1, 100 * item + user) for user in range(30) for item in range(10)]


def test_split_by_time(read):
    split = read(text([*GRID, (0, 0, 1, 5000)]), split="time", valid_share=0.2)
    items = [
        {item for _, item in named(split, split.part(part))} for part in ("train", "valid", "test")
    ]
    assert items == [set("0123456"), set("78"), set("9")]


def test_random_split_is_seeded_and_leaves_everyone_something(read, tmp_path):
    options = {"split": "random", "test_share": 0.4}
    split = read(text(GRID + [(f"lone{n}", 0, 1, 1) for n in range(30)]), **options)
    assert split.train.degrees().min() >= 1
    assert split.seen().num_edges == split.summary()["interactions"] == 330
    assert 90 < split.test.num_edges < 150
    again, other = (
        load_split(tmp_path / "events.csv", DataOptions(**options), seed) for seed in (0, 1)
    )
    assert split.fingerprint() == again.fingerprint() != other.fingerprint()


def test_k_core_repeats_until_it_holds(read):
    chain = [("x", 0, 1, 1), ("x", "a", 1, 1), ("y", "a", 1, 1), ("y", "b", 1, 1)]
    split = read(text(GRID + chain), min_user_interactions=2, min_item_interactions=2)
    assert split.train.shape == (30, 10)
    assert split.protocol["dropped"] == {"below the minimum interactions": 4}


def test_a_folder_of_tables(read, tmp_path):
    read(text(ROWS[:4]), "parts/train.csv")
    read(text(ROWS[4:]), "parts/test.csv")
    split = load_split(tmp_path / "parts")
    assert named(split, split.train) == {row[:2] for row in ROWS[:4]}
    assert named(split, split.test) == {row[:2] for row in ROWS[4:]}
