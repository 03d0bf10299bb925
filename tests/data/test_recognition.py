"""Files that look like one thing and are another: each is read rightly, or asked about."""

import decimal
import io
import json
import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch

from disen_ops.data.ids import spelled
from disen_ops.data.read import text as text_module
from tests.data.tables import (
    FRAME,
    PAIRS,
    asks,
    lines,
    load,
    named,
    told,
)


def with_notes(notes, delimiter):
    rows = [(*pair, notes.get(n, "plain"), "5") for n, pair in enumerate(PAIRS)]
    return "".join(delimiter.join(row) + "\n" for row in [("user", "item", "title", "n"), *rows])


@pytest.fixture(params=[64, 1 << 21], ids=["many blocks", "one block"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(text_module, "BLOCK", request.param)


STRAYS = [{3: '"Untitled', 9: 'Mix 12"'}, {3: '"Untitled', 4: 'Mix 12"'}, {0: '"A', 59: 'B"'}]


@pytest.mark.parametrize("notes", [*STRAYS, {3: '"Big" Sam'}, {3: '"Untitled'}, {3: 'a 12" b'}])
@pytest.mark.usefixtures("blocks")
def test_stray_quotes_swallow_no_row(read, notes):
    split = read(with_notes(notes, "\t"))
    assert (named(split), split.protocol["rows"]) == (set(PAIRS), 60)
    assert named(read(with_notes(notes, ","), multiline="no")) == set(PAIRS)


@pytest.mark.parametrize("notes", STRAYS)
def test_rows_within_quotes_are_asked_about(read, notes):
    with asks(r"unmatched quote.*--multiline"):
        read(with_notes(notes, ","))
    first, last = notes
    inside = set(PAIRS[first + 1 : last + 1])
    assert named(read(with_notes(notes, ","), multiline="yes")) == set(PAIRS) - inside


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.usefixtures("blocks")
def test_values_that_span_lines_are_one_row(read, delimiter):
    split = read(with_notes(dict.fromkeys(range(0, 60, 7), '"a\n\nb, c, d, ""e""\nf"'), delimiter))
    assert (named(split), split.protocol["rows"]) == (set(PAIRS), 60)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r'"a \"good\" tin"', 'a "good" tin'),
        (r'"a \"good\", big tin"', 'a "good", big tin'),
        ('"Big" Sam', '"Big" Sam'),
        ('"C:\\"', "C:\\"),
        (' "a, b" ', "a, b"),
    ],
)
def test_ways_of_quoting(read, written, meant):
    assert named(read(f"user,item,n\n1,{written},5\n2,x,4\n")) == {("1", meant), ("2", "x")}


def test_a_broken_line_is_not_a_row(read):
    split = read(with_notes({5: "one\ntwo words,more"}, ","))
    assert (named(split), split.protocol["dropped"]) == (set(PAIRS), {"too few fields": 1})


@pytest.mark.parametrize("null", ["\\N", "NULL", "NA", "nan", "None"])
def test_null_is_no_user(read, null):
    content = lines("{u},{i}", "user,item\n") + f"{null},100\n" * 30
    split = read(content)
    assert (named(split), split.protocol["dropped"]) == (set(PAIRS), {"no user": 30})
    assert null in read(content, ids="text").user_ids


def test_a_word_that_may_be_null_is_asked_about(read):
    content = lines("u{u},{i}", "user,item\n") + "null,100\n" * 30
    with asks("'null', in 30 rows, may mean none"):
        read(content)
    assert len(read(content, where="user!=null").user_ids) == 12


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8"])
@pytest.mark.parametrize("before", [0, 3, 3000])
@pytest.mark.parametrize("word", ["crème", "Größe", "niño €5"])
@pytest.mark.usefixtures("blocks")
def test_encodings(read, encoding, before, word):
    before = min(before, text_module.BLOCK)
    split = read(("user,item\r\n" + "ann,tea\r\n" * before + f"ann,{word}\r\n").encode(encoding))
    assert word in split.item_ids
    assert (f"encoding: {encoding}" in told(split)) == (encoding != "utf-8")


@pytest.mark.parametrize("place", [0, 30, 59])
@pytest.mark.usefixtures("blocks")
def test_one_bad_byte_garbles_nothing(read, place):
    content = with_notes({place: "@"}, ",").replace(",1", ",é1").encode().replace(b"@", b"\xe9")
    with asks("--encoding"):
        read(content)
    assert named(read(content, encoding="utf-8")) == {(u, f"é{i}") for u, i in PAIRS}


def test_an_encoding_that_is_given(read):
    content = "user,item\nann,чай\n".encode("cp1251")
    assert read(content, encoding="cp1251").item_ids == ["чай"]
    with asks("is not utf-8"):
        read(content, encoding="utf-8")


@pytest.mark.parametrize(
    ("form", "doubt"),
    [
        ("{u}\t2021-03-04T10:00:00Z\t51.1\t4.1\t{i}", "column 2 holds times"),
        ("{u},{t},{i}", "column 2 holds times"),
        ("{t},{u},{i}", "column 1 holds times"),
        ("{u},{r}.5,{i}", "column 2 holds fractions"),
        ("{u},{r},{i}", "the item could be column 3"),
        ("{u},view,x{i},{t}", "the item could be column 3"),
    ],
)
def test_with_no_header_the_values_must_fit(read, form, doubt):
    with asks(f"{doubt}.*--item-column"):
        read(lines(form))


@pytest.mark.parametrize(
    ("form", "header"),
    [
        ("{u}\t{i}\t4.{r}000000\t{t}", ""),
        ("{u},{i},{t},{r}", ""),
        ("{u},{i},{r},x,{t}", ""),
        ("{u},{i},{t}", "user,item,t_dat\n"),
        ("{u},{i},{r},x,{t}000", "user,item,a,b,when\n"),
    ],
)
def test_the_time_is_found(read, form, header):
    split = read(lines(form, header), split="leave-one-out")
    assert named(split, split.test) == set(PAIRS[4::5])
    assert read(lines(form, header)).protocol["split"] == "latest"


def test_a_time_that_is_unclear(read):
    with asks(r"the time could be 'a' .* or 'b' .*--split random"):
        read(lines("{u},{i},{t},{t}", "user,item,a,b\n"))
    with asks("the time could be column 4"):
        read(lines("{u},{i},{r},{r}"), split="leave-one-out")
    born = lines("{u},{i},1980-{u}-01", "user,item,born\n")
    assert "split: at random\n" in told(read(born))
    assert "'born' has one time for each user" in told(read(born))
    assert "chosen at random" in told(load(FRAME, split="leave-one-out"))


@pytest.mark.parametrize(
    "form",
    [
        " {u} {i} {r}",
        "{u}  {i}  {r}",
        "{u:>4} {i:>6} {r} ",
        "{u} {i} {r}\t{t}",
        "{u};{i};{r},5",
        '"{u}" "{i}"  {r}',
    ],
)
def test_spaces_and_delimiters(read, form):
    split = read(lines(form), min_rating=3)
    assert named(split) == {pair for n, pair in enumerate(PAIRS) if n % 5 > 1}


def test_a_header_that_was_sorted_in(read):
    assert named(read(lines("{u},{i}") + "userId,movieId\n")) == set(PAIRS)


def test_totals_are_no_user(read):
    split = read(lines("{u},{i}", "user,item\n") + "Total,7150\n")
    assert (named(split), split.protocol["dropped"]) == (set(PAIRS), {"a total": 1})


LISTED = FRAME.groupby("user", as_index=False).agg(list)


@pytest.mark.parametrize(
    "way",
    [
        lambda read: load(LISTED),
        lambda read: load(LISTED.assign(item=LISTED.item.map(lambda v: np.array(v, int)))),
        lambda read: load(pl.DataFrame(LISTED.to_dict("list"))),
        lambda read: read(LISTED.to_parquet()),
        lambda read: read(LISTED.to_json(orient="records", lines=True)),
        lambda read: read(LISTED.rename(columns={"item": "items"}).to_json(orient="records")),
        *(
            lambda read, orient=orient: read(FRAME.to_json(orient=orient))
            for orient in ("columns", "split", "table")
        ),
        lambda read: read(json.dumps(FRAME.to_dict("list"), indent=1)),
    ],
)
def test_lists_of_items_and_pandas_json(read, way):
    assert named(way(read)) == set(PAIRS)


def test_lists_keep_their_own_ratings(read):
    frame = pd.DataFrame(
        {"user": [1, 2, 3], "item": [[5, 6], [], [7]], "rating": [[1, -1], [], [2]]}
    )
    for split in (load(frame), read(frame.to_parquet())):
        assert named(split) == {("1", "5"), ("3", "7")}
        assert split.protocol["dropped"] == {"no item": 1, "negative rating": 1}
    with asks("is a list"):
        read(LISTED.to_csv(index=False))
    with asks("nested values"):
        load(pd.DataFrame({"user": [1], "item": [{"id": 2}]}))


@pytest.mark.parametrize("prefix", ["", "u"])
def test_pandas_labels(read, prefix):
    frame = pd.DataFrame([(prefix + u, i, 4) for u, i in PAIRS])
    expected = {(prefix + u, i) for u, i in PAIRS}
    assert named(load(frame)) == named(read(frame.to_csv())) == expected
    assert named(load(frame, user_column=0, item_column=1)) == expected
    assert named(read(frame.to_csv(index=False), header="yes")) == expected
    with asks("a position, 'column 1', or a label, 'column 2'"):
        load(frame, user_column=1, item_column=2)
    assert named(load(frame, user_column="column 1", item_column="column 2")) == expected
    with asks(r"numbers the rows|--layout"):
        read(frame.to_csv(header=False))


@pytest.mark.parametrize("odd", ["007", "POST"])
def test_a_column_of_objects(odd):
    users = load(pd.DataFrame({"user": [*range(5000), odd], "item": 1})).user_ids
    assert set(users) == {*map(str, range(5000)), odd}


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([decimal.Decimal(1), decimal.Decimal(20)], pa.decimal128(38, 10)),
        pa.array([1.0, 20.0]),
        pa.array([1, 20], pa.uint8()),
        pa.array([b"1", b"20"]),
        pa.array(["1", " 20"]).dictionary_encode(),
        pa.array(["1.0", "20.0"]),
    ],
    ids=lambda ids: str(ids.type),
)
def test_types_of_ids(ids):
    table = pa.table({"user": ids, "item": ["a", "b"]})
    for source in (table, table.to_pandas(), pl.from_arrow(table)):
        assert load(source).user_ids == ["1", "20"]


def test_uuids_and_an_index():
    frame = pd.DataFrame({"user": [key := uuid.UUID(int=7)], "item": [1]})
    assert load(frame).user_ids == load(frame.set_index("user")).user_ids == [str(key)]


def test_unused_columns_may_hold_anything():
    frame = FRAME.assign(
        band=pd.cut(np.arange(60), 3),
        month=pd.period_range("2020-01", periods=60, freq="M"),
        rare=pd.arrays.SparseArray([0] * 60),
        thing=[object()] * 60,
        wave=1j,
    )
    assert named(load(frame)) == set(PAIRS)


def test_lookups_spell_ids_as_reading_does():
    frame = pd.DataFrame({"user": [7, None, 12], "item": [1, 2, 3]})
    users = frame.user.dropna()
    ways = [users, users.unique(), torch.tensor([7, 12]), list(torch.tensor([7.0, 12.0]))]
    for values in (*ways, pl.Series([7, 12]), pa.array([7.0, 12.0]), iter([" 7", np.int8(12)])):
        assert spelled(values) == load(frame).user_ids[::-1]
    assert [spelled(one) for one in (7.0, "7", torch.tensor(7), np.float32(7))] == [["7"]] * 4


def test_ids_that_were_damaged(read):
    mixed = "user,item\n7,a\n7.0,b\n"
    with asks(r"--ids numbers.*--ids text"):
        read(mixed)
    assert read(mixed, ids="numbers").user_ids == ["7"]
    assert read(mixed, ids="text").user_ids == ["7", "7.0"]
    assert read("user,item\na,1.0\na,1.5\n").item_ids == ["1.0", "1.5"]
    with asks("rounded to 15 digits"):
        read(lines("1234567890123{i}0000,{u}", "user,item\n").replace("1234", "123"))
    assert len(read(lines("1234567890123456{i},{u}", "user,item\n")).user_ids) == 40


def test_ids_in_powers_of_ten(read):
    np.savetxt(file := io.StringIO(), np.array(PAIRS, int), delimiter=",")
    assert named(read(file.getvalue())) == set(PAIRS)
    assert read("user,item\n99999,a\n1e+05,a\n100001,a\n").user_ids[0] == "100000"
    with asks("rounded by a spreadsheet"):
        read("user,item\n1.23E+05,a\n1.24E+05,a\n")


def test_ids_that_look_alike_are_told(read):
    split = read("user,item\n1,a b\n2,a\xa0b\n")
    assert r"kept apart, as 'a\xa0b' from 'a b'" in told(split)


@pytest.mark.parametrize("header", ["uid,account_id,sku,content", "user,x,sku,content"])
def test_a_vague_name_wins_nothing(read, header):
    with asks(r"could be .* choose with --(user|item)-column"):
        read(lines("{u},1,{i},web", header + "\n"))


def test_the_values_of_a_matrix(read):
    matrix = scipy.sparse.csr_array(np.array([[4.1, np.nan, 0], [-1, 2, 5]], np.float32))
    for way in (load, lambda m, **options: read(pickle.dumps(m), "m.pkl", **options)):
        assert way(matrix).protocol["dropped"] == {"no rating": 1, "negative rating": 1}
        assert named(way(matrix, min_rating=4.1)) == {("0", "0"), ("1", "2")}


@pytest.mark.parametrize(
    ("name", "good", "bad", "reason"),
    [
        ("rating", "1", "-1", "negative rating"),
        ("score", "0", "-0.5", "negative rating"),
        ("label", "1", "0", "0 of a 0/1 rating"),
        ("clicked", "True", "False", "0 of a 0/1 rating"),
    ],
)
def test_a_dislike_is_no_interaction(read, name, good, bad, reason):
    content = f"user,item,{name}\n1,a,{good}\n1,b,{bad}\n2,b,{good}\n"
    for split in (read(content), load(pd.read_csv(io.StringIO(content)))):
        assert (named(split), split.protocol["dropped"]) == ({("1", "a"), ("2", "b")}, {reason: 1})
    assert len(named(read(content, dislikes="keep"))) == 3
    assert len(named(read(content, min_rating=-1))) == 3


def test_the_0_of_a_scale_is_kept(read):
    assert len(named(read("user,item,rating\n1,a,0\n1,b,1\n1,c,8\n"))) == 3


def test_events_are_listed_and_filtered(read):
    content = "user,item,event_type\n1,a,view\n1,b,view\n1,c,cart\n1,d,remove_from_cart\n"
    assert "event_type: 2 view, 1 cart, 1 remove_from_cart; choose" in told(
        read(content, dislikes="keep")
    )
    for where in (["event_type=view", "event_type=cart"], "Event Type!=remove_from_cart"):
        split = read(content, where=where)
        assert (split.item_ids, split.protocol["dropped"]) == (list("abc"), {"filtered out": 1})
    assert read(content, where=["3=view", "item!=a"]).item_ids == ["b"]
    with asks("never 'buy'; its values include 'view'"):
        read(content, where="event_type=buy")


@pytest.mark.parametrize("delimiter", " \t,")
def test_lists_of_one_length(read, delimiter):
    content = "".join(delimiter.join([u, *items]) + "\n" for u, items in LISTED.to_numpy())
    with asks("--layout lists"):
        read(content, "all.txt")
    assert named(read(content, "all.txt", layout="lists", delimiter=delimiter)) == set(PAIRS)
