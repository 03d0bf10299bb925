"""A batch of new events is read by the decisions that reading the run's own data took."""

import dataclasses
import io
import json
import os
import random
import sys

import pandas as pd
import pytest

import disen_ops
from disen_ops.common.errors import DataError, Notice
from disen_ops.data.growing import pooled
from disen_ops.data.loading import load_domains, load_split
from disen_ops.data.options import DataOptions
from disen_ops.data.updates import with_batch
from disen_ops.runs.stored_data import StoredData
from tests.data.tables import FRAME, PAIRS, asks, lines, named, rejected, workbook

CASES = 3 * int(os.environ.get("DISEN_OPS_EXAMPLES", 25))


@pytest.fixture
def grow(read, tmp_path):
    """Reads a table, then each batch, with the data stored and opened again in between."""

    def grow(table, *batches, is_old=False, given=None, **options):
        data, recorded = read(table, **options), DataOptions(**options).changed()
        if is_old:
            del data.protocol["reading"]
        for batch in batches:
            if isinstance(batch, str | bytes):
                (tmp_path / "new").write_bytes(batch.encode() if type(batch) is str else batch)
                batch = tmp_path / "new"
            data, added = with_batch(StoredData.of(data).built(), batch, recorded, given)
        return StoredData.of(data).built(), json.loads(json.dumps(added))

    return grow


def new(data):
    return named(data) - set(PAIRS)


HEADER = "user,item,rating\n"
LABELS = lines("{u},{i},1", HEADER) + "1,7,0\n"
STARS = lines("{u},{i},{r}", HEADER)


@pytest.mark.parametrize("is_old", [False, True])
def test_only_0s_after_0_1_labels_are_dislikes(grow, is_old):
    data, added = grow(LABELS, HEADER + "2,100,0\nnew,101,0\n", is_old=is_old)
    assert (new(data), added["interactions"], added["rejected"]) == (set(), 0, 2)
    assert rejected(data) == {("1", "7"), ("2", "100"), ("new", "101")}
    assert data.test.num_edges > 0


def test_0s_and_1s_after_a_scale_are_kept(grow):
    data, _ = grow(STARS, HEADER + "1,a,0\n1,b,1\n")
    assert (new(data), rejected(data)) == ({("1", "a"), ("1", "b")}, set())


@pytest.mark.parametrize(
    ("table", "batch", "is_old"),
    [(LABELS, "1,a,0\n1,b,5\n", False), (STARS, "1,a,0\n1,b,1\n", True)],
    ids=["another scale", "an old run"],
)
def test_a_0_that_the_run_does_not_explain(grow, table, batch, is_old):
    with asks("--min-rating 1 if it is, or --min-rating 0"):
        grow(table, HEADER + batch, is_old=is_old)
    data, _ = grow(table, HEADER + batch, is_old=is_old, given={"min_rating": 1})
    assert (new(data), ("1", "a") in rejected(data)) == ({("1", "b")}, True)


@pytest.mark.parametrize("is_old", [False, True])
def test_ids_are_spelled_as_the_runs_are(grow, is_old):
    batch = "user,item\nann,3.0\nann,4.0\n"
    data, _ = grow("user,item\nbo,3.0\nbo,3.1\nbo,4.0\n", batch, is_old=is_old)
    assert data.item_ids == ["3.0", "3.1", "4.0"]
    data, _ = grow("user,item\nbo,3\nbo,4\n", batch, is_old=is_old)
    assert data.item_ids == ["3", "4"]


@pytest.mark.parametrize("is_old", [False, True])
def test_nan_is_missing_among_the_runs_numbers_only(grow, is_old):
    data, added = grow(STARS, HEADER + "nan,100,5\n1,a,5\n", is_old=is_old)
    assert (new(data), added["dropped"]) == ({("1", "a")}, {"no user": 1})
    numbers = lines("{u},{i}", "user,item\n") + "nan,100\n"
    assert "nan" in grow("user,item\nann,100\n", numbers, is_old=is_old)[0].user_ids


@pytest.mark.parametrize(
    ("table", "batch", "options"),
    [
        (lines("{r};{i};{u}", "rating;item;user\n"), "5;7;1\n-1;8;1\n", {}),
        (lines("{u} {i} {r}", "user item rating\n"), "1 7 5\n2 8 -1\n", {}),
        (lines("{u},{i},x", "who,what,kind\n"), "1,7,x\n1,8,y\n", {"where": "kind=x"}),
        (lines("{u},{i},x", "who,what,kind\n"), "kind,what,who\nx,7,1\n", {"where": "3=x"}),
        (lines("{u},{i},{r}"), "1,7,0\n", {"time_column": 3}),
        ("".join(f"{u} {i} {i}\n" for u, i in PAIRS), "1 7 7\n", {"layout": "lists"}),
    ],
    ids=["other order", "spaces", "where", "moved columns", "time by position", "lists"],
)
def test_a_batch_is_laid_out_as_the_runs_file_was(grow, table, batch, options):
    if table.startswith("who"):
        options = options | {"user_column": 1, "item_column": 2, "header": "yes"}
    assert new(grow(table, batch, **options)[0]) == {("1", "7")}


def test_an_old_run_knows_no_layout_but_knows_its_ids(grow):
    table = lines("{i},{u}", "item,user\n")
    with asks("their users look like the run's items.*--user-column"):
        grow(table, "139,1\n", is_old=True)
    assert new(grow(table, "1,139\n", is_old=True)[0]) == {("1", "139")}


def test_a_line_of_lists_needs_no_layout(grow):
    assert named(grow("0 1 2 3\n1 2\n2 1 0\n", "1 3 4\n")[0]) >= {("1", "3"), ("1", "4")}


def test_a_batch_of_another_shape(grow):
    table = lines("{r},{i},{u}", "rating,item,user\n")
    with asks("2 columns where earlier rows had 3.*--user-column"):
        grow(table, "7,1\n")
    with asks("no user column among 'a', 'b', 'c'"):
        grow(table, "a,b,c\n5,7,1\n")
    for batch in (pd.DataFrame({"uid": [1], "sku": [7]}), '{"item": 7, "user": 1}\n'):
        assert new(grow(table, batch, delimiter=",")[0]) == {("1", "7")}


def test_the_sheet_the_encoding_and_the_dates_are_the_runs(grow):
    one = pd.DataFrame({"user": [1], "item": [7]})
    assert new(grow(workbook(log=FRAME), workbook(old=FRAME, log=one))[0]) == {("1", "7")}
    table, batch = "user,item\nann,crème\n".encode("cp1252"), "é,é\n".encode("cp1252")
    assert ("é", "é") in named(grow(table, batch)[0])
    dated = "user,item,date\n1,a,25/03/2020\n"
    data, _ = grow(dated, "1,b,01/04/2020\n1,c,04/01/2020\n", where="date>=2020-03-01")
    assert data.item_ids == ["a", "b"]


@pytest.mark.parametrize(
    "batch", ["", HEADER, HEADER + "1,a,2\n", "[]", pd.DataFrame(), FRAME.assign(rating=5)[:0]]
)
def test_an_empty_batch_is_no_error(read, grow, batch):
    data, added = grow(STARS, batch, where="rating=5")
    assert added["interactions"] == added["new_users"] == added["new_items"] == 0
    assert data.fingerprint() == read(STARS, where="rating=5").fingerprint()


def test_a_dislike_in_a_batch_of_events(grow):
    table, batch = lines("{u},{i},buy", "user,item,event\n"), "1,7,buy\n1,8,return\n"
    with asks("'return', which would be learned as a liking.*--where event=buy"):
        grow(table, batch)
    data, _ = grow(table, batch, where="event=buy")
    assert (new(data), rejected(data)) == ({("1", "7")}, {("1", "8")})


def test_the_same_purchase_on_two_days_is_two_batches(grow):
    def prints(batch):
        return grow(lines("{u},{i},{t}", "user,item,ts\n"), batch)[1]["fingerprints"]

    monday = prints("1,7,1700000000\n2,8,1700000001\n")
    assert monday == prints("2,8,1700000001\n1,7,1700000000\n")
    assert monday != prints("1,7,1700086400\n2,8,1700086401\n")


def test_each_domain_reads_by_its_own_decisions(tmp_path, monkeypatch):
    labelled = FRAME.assign(rating=1)
    rated = FRAME.assign(item="b" + FRAME.item, rating=4)
    data = load_domains(labelled, rated)
    for item, sizes in (("100", [1, 0]), ("b100", [0, 0])):
        batch = pd.DataFrame({"user": ["new"], "item": [item], "rating": [0]})
        grown, added = with_batch(data, batch, {})
        assert [len(domain.rejected) for domain in grown.domains] == sizes
        assert added["new_users"] == 1 - sizes[0]
    assert with_batch(data, labelled[:0], {})[1]["interactions"] == 0
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"1,100,0\n")))
    with asks("--domain"):
        with_batch(data, "-", {})
    assert with_batch(data, "-", {}, side=0)[1]["rejected"] == 1


def test_rejected_pairs_leave_the_fingerprint_alone(read):
    split = read(LABELS)
    plain = dataclasses.replace(split, rejected=load_split(FRAME).rejected)
    assert rejected(split)
    assert split.fingerprint() == plain.fingerprint()
    assert pooled(split, []) is split


def random_table(draw):
    """Its header, its rows and its options. The first rows show every kind of value."""
    user = draw.choice(["{}", "u{}", "{}.0", "0{}"])
    item = draw.choice(["{}", "é{}", "{}.0", "3.{}"])
    scale = draw.choice([None, [0, 1], [-1, 1], [0, 1, 2, 5]])
    users = [*map(user.format, range(1, 14)), "nan", "NULL"]
    columns = {
        "user": users,
        "item": [item.format(n) for n in range(15)],
        "rating": scale,
        "plays": draw.choice([None, [0, 1, 2.5]]),
        "event": draw.choice([None, ["buy", "view", "dislike"]]),
        "date": draw.choice([None, [f"{day:02}/03/2021" for day in (25, 1, 2, 11)]]),
    }
    columns = {name: values for name, values in columns.items() if values}
    header = draw.sample(list(columns), len(columns))
    best = {"rating": 1, "plays": 1, "event": "buy", "date": "25/03/2021"}
    first = [
        [best[name] if name in best else columns[name][n] for name in header] for n in range(15)
    ]
    if scale:
        first[1][header.index("rating")] = scale[-1]
    rows = [[draw.choice(columns[name]) for name in header] for _ in range(draw.randint(3, 40))]
    where = ["event=buy"] * ("event" in columns) + ["date>=2021-03-02"] * ("date" in columns)
    options = {"where": where, "weight_column": "plays" if "plays" in columns else None}
    if scale and draw.random() < 0.3:
        options["min_rating"] = 1
    return header, first, rows, options


def weights_of(data):
    graph = pooled(data).train
    pairs = zip(*graph.edges(), graph.weight.tolist(), strict=True)
    return {(data.user_ids[u], data.item_ids[i]): weight for u, i, weight in pairs}


@pytest.mark.parametrize("seed", range(CASES))
def test_whole_and_in_batches_alike(read, grow, seed):
    draw = random.Random(seed)
    header, first, rows, options = random_table(draw)
    delimiter = draw.choice(",\t;| ")

    def text(rows):
        return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)

    cuts = sorted(draw.choices(range(len(rows)), k=draw.randint(1, 5)))
    head, *later = (rows[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    batches = [text([header] * draw.randint(0, 1) + batch) for batch in later]
    whole = read(text([header, *first, *rows]), **options)
    grown, _ = grow(text([header, *first, *head]), *batches, **options)
    assert weights_of(grown) == weights_of(whole)
    assert rejected(grown) == rejected(whole)


def test_a_run_learns_batches_and_remembers_dislikes(tmp_path):
    def batch(rating, day):
        return pd.DataFrame({"user": 1, "item": [139], "rating": rating, "n": 2, "date": day})

    def offered(run):
        return {row.item for row in run.recommend(["1"], k=40)}

    table = FRAME.assign(rating=1, n=1)
    run = disen_ops.fit(table, model="lightgcn", epochs=1, weight_column="n")
    assert "139" in offered(run)
    run.update(batch(0, "2024-01-01"), tmp_path / "run")
    run = disen_ops.load(tmp_path / "run")
    assert "139" not in offered(run)
    with pytest.warns(Notice, match="nothing is learned"):
        assert run.update(table[:0]).metrics == run.metrics
    run = run.update(batch(1, "2024-01-02")).update(batch(1, "2024-01-03"))
    assert weights_of(run.learned)["1", "139"] == 4
    with pytest.raises(DataError, match="split= is not one"):
        run.update(table, split="time")
