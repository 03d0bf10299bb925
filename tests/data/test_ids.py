"""Ids that a caller gives, in Python or in a file."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from disen_ops.data.ids import spelled
from disen_ops.data.read.id_files import read_ids
from tests.data.tables import asks


def test_one_column_stands_for_its_values():
    frames = [make({"item": [7, 12]}) for make in (pd.DataFrame, pl.DataFrame, pa.table)]
    for values in (*frames, np.array([[7], [12]]), torch.tensor([[7], [12]]), [(7,), ("12",)]):
        assert spelled(values) == ["7", "12"]


def test_pairs_and_wider_tables_are_refused():
    columns = {"user": ["ann"], "item": ["oats"]}
    frames = [make(columns) for make in (pd.DataFrame, pl.DataFrame, pa.table)]
    for values in (*frames, np.ones((3, 2)), [("ann", "oats")], [{"item": "oats"}]):
        with asks("expected ids, not"):
            spelled(values)


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("oats\n\n tea \n", ["oats", "tea"]),
        ('"oats"\r\n"a ""b"", c"\r\n', ["oats", 'a "b", c']),
        ('"a;b"\n', ["a;b"]),
        ("\ufeffItem ID\noats,\n", ["oats"]),
        ("user\noats\n", ["user", "oats"]),
        ("Fly, The\nBirds, The\n", ["Fly, The", "Birds, The"]),
        ("", []),
    ],
)
def test_a_file_of_ids(tmp_path, content, ids):
    (tmp_path / "ids").write_bytes(content.encode())
    assert read_ids(tmp_path / "ids", {"oats", "tea", "user", "Fly, The"}) == ids


@pytest.mark.parametrize("content", ["user,item\nann,rice\n", "tea\nann\toats\n", '"a";"b"\n'])
def test_a_file_of_two_columns_is_refused(tmp_path, content):
    (tmp_path / "ids").write_text(content)
    with asks("more than one column"):
        read_ids(tmp_path / "ids", {"oats", "tea"})
