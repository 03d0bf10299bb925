"""Tables that invite a wrong reading: each is read rightly, asked about, or refused by name."""

import io
import struct
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse

from tests.data.tables import (
    FRAME,
    PAIRS,
    asks,
    folder_of,
    formatted,
    lines,
    load,
    named,
    rejected,
    saved,
    told,
    workbook,
)

RATED = lines("{u},{i},{r},{t}", "user,item,rating,ts\n")


def rated(*stars):
    return {pair for n, pair in enumerate(PAIRS) if 1 + n % 5 in stars}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("rating\nann,tea,5\nann,oats,1\nbo,oats,4\n", {"min_rating": 4}),
        ("rating\nann,tea,5\nann,oats,1\nbo,oats,4\n", {"where": "rating>=4"}),
        ("rating\nann,tea,1\nann,oats,-1\nbo,oats,1\n", {}),
        *(
            (f"rating\nann,tea,1\nann,oats,{minus}\nbo,oats,2\n", {})
            for minus in ("\u22121", "(1.5)", "1-")
        ),
        ("label\nann,tea,1\nann,oats,0\nbo,oats,1\n", {}),
        ("event\nann,tea,buy\nann,oats,dislike\nann,rice,view\n", {"where": "event=buy"}),
    ],
)
def test_what_a_user_turned_down_is_remembered(read, tmp_path, content, options):
    assert rejected(read("user,item," + content, "all/train.csv", **options)) == {("ann", "oats")}
    assert rejected(load(tmp_path / "all", **options)) == {("ann", "oats")}


@pytest.mark.parametrize("column", ["event", "feedback", "status"])
@pytest.mark.parametrize("event", ["dislike", "return", "remove_from_cart", "Thumbs Down"])
def test_an_event_that_sounds_like_a_dislike_is_asked_about(read, column, event):
    content = lines("{u},{i},buy", f"user,item,{column}\n") + f"1,7,{event}\n"
    with asks(f"say which events count, as with --where {column}=buy.*--dislikes keep"):
        read(content)
    assert named(read(content, where=f"{column}=buy")) == set(PAIRS)
    for options in ({"dislikes": "keep"}, {"where": [f"{column}=buy", f"{column}={event}"]}):
        assert ("1", "7") in named(read(content, **options))


@pytest.mark.parametrize(
    ("where", "stars"),
    [
        ("rating>=4", [4, 5]),
        ("rating > 4", [5]),
        (["rating<=2", "rating!=1"], [2]),
        (["rating>1", "rating<4"], [2, 3]),
        ("rating==4.0", [4]),
    ],
)
def test_comparisons_of_numbers(read, where, stars):
    assert named(read(RATED * 2, where=where)) == rated(*stars)
    assert named(load(pd.read_csv(io.StringIO(RATED)), where=where)) == rated(*stars)


@pytest.mark.parametrize("form", [None, "%Y-%m-%d", "%d/%m/%Y %H:%M", "%Y%m%d", "%s", "%s000"])
def test_comparisons_of_times(form):
    days = pd.date_range("2021-01-01 12:00", periods=60)
    frame = FRAME.assign(date=[formatted(day, form) for day in days] if form else days)
    assert named(load(frame, where="date>=2021-02-01")) == set(PAIRS[31:])


def test_a_comparison_that_has_no_meaning(read):
    with asks("--where compares with a number or a time"):
        read(RATED, where="rating>=good")
    with asks("not plainly times"):
        read(RATED, where="rating>2021-01-01")
    with asks("'x' is not a plain number"):
        read(RATED + "1,7,x,\n", where="rating>3")


@pytest.mark.parametrize("oldest", ["1600000000000", "20200913"])
def test_times_in_two_units(read, oldest):
    content = f"user,item,ts\n1,a,{oldest}\n1,b,1650000000\n1,c,1700000000\n"
    with asks("different units.*--split random"):
        read(content)
    assert len(named(read(content, split="random"))) == 3


def latest(split):
    return {item for _, item in named(split, split.test)}


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("user,item,date,time\n", "2021-03-04,{}"),
        ("user,item,OrderDate,OrderTime\n", "20210304,{}"),
        ("", "2021-03-04,{}"),
        ("user,item,utcTimestamp\n", "Tue Apr 03 {}:09 +0000 2012"),
    ],
)
def test_the_clock_counts(read, header, form):
    rows = (f"{u},{i},{form.format(f'1{n % 5}:30')}\n" for n, (u, i) in enumerate(PAIRS))
    split = read(header + "".join(rows), split="leave-one-out")
    assert named(split, split.test) == set(PAIRS[4::5])


def test_a_timestamp_that_cannot_be_read_is_asked_about(read):
    with asks("--time-format"):
        read(lines("{u},{i},day {r} of May", "user,item,utcTimestamp\n"))


def test_the_year_9999_is_last(read):
    content = "user,item,date\n1,a,9999-12-31\n1,b,2020-01-01\n1,c,2021-01-01\n"
    assert latest(read(content, split="leave-one-out")) == {"a"}


def test_merged_cells_hold_for_each_of_their_rows(read):
    grouped = FRAME.assign(rating=3).groupby(["user", "item"]).rating.max()
    assert named(read(saved(grouped.to_excel))) == set(PAIRS)
    assert named(read(saved(lambda f: grouped.to_excel(f, startrow=2, startcol=1)))) == set(PAIRS)


def test_most_rows_are_not_dropped_unasked(read):
    frame = FRAME.assign(user=FRAME.user.mask(FRAME.user.duplicated()))
    for way in (load, lambda frame, **options: read(frame.to_csv(index=False), **options)):
        with asks("48 of 60 rows have no user.*--where user!="):
            way(frame)
        assert named(way(frame, where="user!=")) == set(PAIRS[::5])


def test_parts_have_one_layout(tmp_path):
    parts = {"part-0.csv": "", "part-1.csv": "item,user\n101,1\n", "part-2.csv": "101,2\n"}
    assert named(load(folder_of(tmp_path, **parts))) == {("1", "101"), ("2", "101")}
    with asks("has no header, and .* has its user and item elsewhere"):
        load(folder_of(tmp_path, **{"part-0.csv": "101,3\n"}))
    split = load(folder_of(tmp_path / "s", train__csv="item,user\n101,1\n", test__csv="102,1\n"))
    assert named(split, split.test) == {("1", "102")}


def test_two_sheets_that_could_both_be_interactions(read):
    other = FRAME[:9].set_axis(["who", "what"], axis=1)
    with asks("--sheet"):
        read(workbook(old=FRAME, new=other))
    titles = pd.DataFrame({"item": range(99), "title": "x"})
    assert named(read(workbook(titles=titles, log=FRAME))) == set(PAIRS)


def test_json_by_index(read):
    assert named(read(FRAME.to_json(orient="index"))) == set(PAIRS)
    with asks("rows and columns are both numbered"):
        read(pd.DataFrame(PAIRS).to_json(orient="index"))


@pytest.mark.parametrize("shape", [(20, 3), (6, 5), (30, 40)])
@pytest.mark.parametrize("top", [1, 5])
def test_a_dense_matrix_is_not_a_table(read, shape, top):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(draw.integers(1, top + 1, shape) * (draw.random(shape) < 0.4))
    for way in (load, lambda f: read(f.to_csv()), lambda f: read(f.to_csv(index=False, header=0))):
        with asks("a matrix of users by items|is a header"):
            way(frame)


MATRIX = scipy.sparse.coo_array(np.eye(3))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("1:\n501,3,2005-09-06\n2:\n501,4,2005-10-19\n", "Netflix"),
        (saved(lambda file: scipy.io.mmwrite(file, MATRIX)), "Matrix Market"),
        (saved(lambda file: scipy.sparse.save_npz(file, MATRIX)), "save_npz"),
        (saved(lambda file: np.save(file, np.eye(3))), "NumPy"),
        (b"FEA1" + bytes(40) + b"FEA1", "Feather of version 1"),
        ("2 10 11\n3 10 12 13\n2 11 14\n", "the count of its items.*--layout lists"),
        ("1\t1\t7\t1600000000\n1\t1\t8\t1600000000\n2\t3\t7\t1600000500\n", "basket.*--item-col"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_layout_that_is_refused_by_name(read, tmp_path, content, name):
    with asks(name):
        read(content, "all/train.txt")
    with asks(name):
        load(tmp_path / "all")


def test_comments_are_no_pairs(read):
    split = read("% bip unweighted\n% 60 12\n" + lines("{u} {i}") + "% end\n")
    assert named(split) == set(PAIRS)
    assert "comments above the table, not read: 2" in told(split)


@pytest.mark.parametrize("rest", [";2,50", ";x"])
def test_a_point_that_may_mark_thousands(read, rest):
    content = f"user;item;plays;price\nann;tea;1.250{rest}\n"
    with asks("'1.250' may have its thousands marked.*--decimal"):
        read(content, weight_column="plays")
    for decimal, weight in (("comma", 1250), ("point", 1.25)):
        assert read(content, weight_column="plays", decimal=decimal).train.weight == weight
    assert read("user,item,plays\nann,tea,1.250\n", weight_column="plays").train.weight == 1.25


def test_a_negative_quantity_has_a_way_out(read):
    content = "user,item,quantity\nann,tea,2\nann,oats,-1\n"
    with asks("not -1; to drop such rows, give --where quantity>0"):
        read(content, weight_column="quantity")
    assert read(content, weight_column="quantity", where="quantity>0").item_ids == ["tea"]


def streamed(file):
    table = pa.table(FRAME)
    with pa.ipc.new_stream(file, table.schema) as stream:
        stream.write_table(table, 25)


CATEGORIES = pl.DataFrame(FRAME.to_dict("list")).cast(pl.Categorical)
SKIPPABLE = struct.pack("<II", 0x184D2A50, 4) + b"note"
FORMATS = {
    "Arrow stream": saved(streamed),
    "lz4": pa.compress(RATED.encode(), "lz4", asbytes=True),
    "zstd behind a skippable frame": SKIPPABLE + pa.compress(RATED.encode(), "zstd", asbytes=True),
    "polars' categories": saved(CATEGORIES.write_ipc),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats_that_are_read(read, name):
    assert named(read(FORMATS[name])) == set(PAIRS)


def test_where_on_a_column_of_folders(tmp_path):
    folder_of(tmp_path / "country=de", **{"part-0.parquet": FRAME[:5].to_parquet()})
    folder_of(tmp_path / "country=fr", **{"part-0.parquet": FRAME[5:].to_parquet()})
    with asks(r"'country' is in the folders' names.*\*\*[/\\]country=de[/\\]\*\*"):
        load(tmp_path, where="country=de")
    assert named(load(tmp_path / "**/country=de/**")) == set(PAIRS[:5])


def test_a_column_that_python_cannot_hold(read):
    table = pa.table(FRAME).append_column("expires", pa.array([10**7] * 60, pa.date32()))
    content = saved(lambda file: pyarrow.parquet.write_table(table, file))
    assert named(load(table)) == named(read(content)) == set(PAIRS)


def test_parquet_uuids():
    """The file has Parquet's own UUID type, which Arrow 18 cannot write."""
    assert load(Path(__file__).with_name("uuids.parquet")).user_ids == [str(uuid.UUID(int=7))]


@pytest.mark.long
def test_more_than_2_gib_of_ids():
    users = pa.array([letter * (1 << 16) for letter in "abcdefgh"] * 128)
    table = pa.table({"user": pa.chunked_array([users] * 33), "item": range(33 * len(users))})
    assert load(table).train.shape == (8, len(table))


def test_a_matrix_with_too_many_rows():
    matrix = scipy.sparse.coo_array(([1], ([0], [0])), shape=(2 * 10**9, 5))
    with asks("must be from 0 to 1999999.*--ids text"):
        load(matrix)
    assert named(load(matrix, ids="text")) == {("0", "0")}
