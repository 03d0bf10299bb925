import shutil

import pytest
import typer

from disen_ops.cli import completeness
from disen_ops.cli.doctor import doctor


def test_this_package_is_complete_and_its_data_files_are_listed():
    assert completeness.missing_parts() == []
    files = [file for file in completeness.ROOT.glob("*/**/*.*") if file.is_file()]
    data = [file for file in files if file.suffix not in (".py", ".pyc", ".pyi", ".so")]
    assert {str(file.relative_to(completeness.ROOT)) for file in data} <= {*completeness.UNIMPORTED}


def test_missing_modules_and_files_are_named(tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns("models", "charts.py", "style.css", "__pycache__", "*.so")
    copy = shutil.copytree(completeness.ROOT, tmp_path / "disen_ops", ignore=ignore)
    monkeypatch.setattr(completeness, "ROOT", copy)
    found = set(completeness.missing_parts())
    assert {"disen_ops.models", "disen_ops.report.charts", "report/style.css"} <= found
    assert all(any(word in name for word in ("models", "charts", "style")) for name in found)


def test_doctor_fails_on_an_incomplete_package(monkeypatch, capsys):
    monkeypatch.setattr(completeness, "UNIMPORTED", ("data/lost.json",))
    with pytest.raises(typer.Exit) as stop:
        doctor()
    assert stop.value.exit_code == 1
    assert "lacks data/lost.json" in capsys.readouterr().out
