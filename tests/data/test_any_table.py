"""A known table, written at random: what is read is exactly its pairs, or a question."""

import csv
import datetime
import io
import os
import random
import re

import pandas as pd
import pytest

from disen_ops.common.errors import DataError
from disen_ops.data.loading import load_split
from disen_ops.data.read import numbering
from disen_ops.data.read import text as text_module
from tests.data.tables import (
    PACKERS,
    formatted,
    named,
    saved,
    workbook,
)

CASES = 12 * int(os.environ.get("DISEN_OPS_EXAMPLES", 25))
IDS = ["{}", "0{}", "u{}", "é{}è", "a b{}", "x,{}", 'q"{}', "{};y|z", "9007199254740{:03}"]
HOSTILE = [
    *('"Untitled', 'Mix 12"', '"Big" Sam', '"', '""', "a,b,c,d", "a;b", "a|b", "a::b", "a\tb"),
    *(
        "one\ntwo",
        "one\r\n\r\ntwo, three",
        "1,2,3\n4,5,6",
        "back\\",
        '\\"',
        "NULL",
        "",
        " ",
        "user",
    ),
    *("crème", "{", "=1+1", "-1", "2021-03-04", "1600000000", "#"),
]
NAMES = {
    "user": ["user_id", "User", "customerId", "uid"],
    "item": ["item_id", "Product ID", "sku", "movieId"],
    "rating": ["rating", "stars"],
    "time": ["timestamp", "Date", "when"],
}


def table(draw):
    """Its columns by role, and the pairs that count."""
    user, item = (draw.choice(IDS) if draw.random() < 0.6 else "{}" for _ in range(2))
    pairs = [
        (user.format(u), item.format(i))
        for u in draw.sample(range(1, 900), draw.randint(4, 30))
        for i in draw.sample(range(20, 80), draw.randint(2, 9))
    ]
    if draw.random() < 0.5:
        draw.shuffle(pairs)
    columns = dict(zip(("user", "item"), map(list, zip(*pairs, strict=True)), strict=True))
    if draw.random() < 0.6:
        columns["rating"] = [draw.choice([-1, 1, 2, 3, 4.5, 5]) for _ in pairs]
        pairs = [pair for pair, rating in zip(pairs, columns["rating"], strict=True) if rating > 0]
    if draw.random() < 0.6:
        form = draw.choice(["%s", "%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M"])
        stamps = (draw.randrange(15 * 10**8, 17 * 10**8) for _ in columns["user"])
        columns["time"] = [formatted(datetime.datetime.fromtimestamp(t), form) for t in stamps]
    for number in range(draw.randint(0, 2)):
        values, share = draw.sample(HOSTILE, draw.randint(1, 6)), draw.choice([0.05, 0.5, 1])
        columns[f"note{number}"] = [
            draw.choice(values) if draw.random() < share else "plain" for _ in columns["user"]
        ]
    return columns, set(pairs)


def delimited(draw, header, rows):
    delimiter, end = draw.choice(",,\t\t;| "), draw.choice(["\n", "\r\n", "\r"])
    rows = [list(map(str, row)) for row in [header] * bool(header) + rows]
    style = draw.choice(["minimal", "all", "backslash", "none"])
    marks = " \t" if delimiter == " " else delimiter
    if style == "none" and not any(
        re.search(f'[{marks}\r\n]|^$|^""?$', v) for r in rows for v in r
    ):
        lines = [delimiter.join(row) + end for row in rows]
    elif style == "backslash":
        quoted = ([re.sub(r'(["\\])', r"\\\1", value) for value in row] for row in rows)
        lines = [delimiter.join(f'"{value}"' for value in row) + end for row in quoted]
    else:
        quoting = csv.QUOTE_ALL if style == "all" or delimiter == " " else csv.QUOTE_MINIMAL
        lines = []
        for row in rows:
            csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
            lines.append(line.getvalue()[:-2] + end)
    for _ in range(draw.choice([0, 0, 3])):
        lines.insert(draw.randrange(len(lines)), end)
    title = f"Export of today{end}{end}" * (bool(header) and draw.random() < 0.2)
    encoding = draw.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
    return (title + "".join(lines)).encode(encoding)


def written(draw, columns):
    roles, has_header = list(columns), draw.random() < 0.75
    if has_header:
        draw.shuffle(roles)
    header = [draw.choice(NAMES.get(role, [role])) for role in roles]
    frame = pd.DataFrame({name: columns[role] for name, role in zip(header, roles, strict=True)})
    kind = draw.choice(["text"] * 12 + ["jsonl", "json", "parquet", "feather", "xlsx"])
    content = {
        "text": lambda: delimited(draw, has_header and header, frame.to_numpy().tolist()),
        "jsonl": lambda: frame.to_json(orient="records", lines=True).encode(),
        "json": lambda: frame.to_json(orient=draw.choice(["records", "columns"])).encode(),
        "parquet": frame.to_parquet,
        "feather": lambda: saved(frame.to_feather),
        "xlsx": lambda: workbook(events=frame),
    }[kind]()
    return draw.choice(list(PACKERS.values()))(content) if draw.random() < 0.3 else content


@pytest.mark.parametrize(
    "seeds", [range(CASES // 6), pytest.param(range(CASES // 6, CASES), marks=pytest.mark.long)]
)
def test_exactly_its_pairs_or_a_question(tmp_path, monkeypatch, seeds):
    questions = 0
    for seed in seeds:
        draw = random.Random(seed)
        columns, pairs = table(draw)
        monkeypatch.setattr(text_module, "BLOCK", draw.choice([700, 1 << 21]))
        monkeypatch.setattr(numbering, "MANY_ROWS", seed % 2 * 1000)
        (tmp_path / "table").write_bytes(written(draw, columns))
        try:
            split = load_split(tmp_path / "table")
        except DataError as error:
            assert re.fullmatch(r".* --[a-z].*", error.with_flags), seed  # noqa: PT017
            questions += 1
            continue
        assert named(split) == pairs, seed
        kept = split.protocol["rows"] - sum(split.protocol["dropped"].values())
        assert kept == len(pairs), seed
    assert questions < len(seeds) / 5
