"""How a command's text reaches the user."""

import os
import subprocess
import sys
import warnings

import pytest

from disen_ops.common.errors import Notice, Option
from tests.processes import ROOT
from tests.runs.folders import fit
from tests.samples import FILMS


def test_a_notice_is_one_line_that_names_flags(cli, monkeypatch):
    def load(*_, **__):
        warnings.warn(Notice("it would be kept with ", Option("min_rating", 4)), stacklevel=1)
        raise ValueError("no more")

    monkeypatch.setattr("disen_ops.runs.saving.read", load)
    told = "error: no more", "", "it would be kept with --min-rating 4\n"
    assert cli("evaluate", "run") == cli("evaluate", "run") == told


@pytest.mark.long
def test_text_is_utf_8_whatever_the_console_is(tmp_path):
    named = FILMS.assign(user="ユーザー" + FILMS.user.astype(str))
    fit(named, out=tmp_path / "größe", epochs=1)
    command = ["-m", "disen_ops", "recommend", tmp_path / "größe", "--all", "-k", "1"]
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    printed = subprocess.check_output([sys.executable, *command], cwd=ROOT, env=variables)
    rows = printed.decode("utf-8").splitlines()[1:]
    assert {row.partition(",")[0] for row in rows} == set(named.user)
