import shutil
import subprocess
import sys

import pytest
import typer

from disen_ops import completeness
from disen_ops.cli.doctor import doctor


def test_this_package_is_complete_and_its_data_files_are_listed():
    assert completeness.missing_parts() == []
    files = [file for file in completeness.ROOT.glob("*/**/*.*") if file.is_file()]
    data = [file for file in files if file.suffix not in (".py", ".pyc", ".pyi", ".so")]
    assert {str(file.relative_to(completeness.ROOT)) for file in data} <= {*completeness.UNIMPORTED}


def test_missing_modules_and_files_are_named(tmp_path):
    ignore = shutil.ignore_patterns("models", "style.css", "__pycache__")
    shutil.copytree(completeness.ROOT, tmp_path / "disen_ops", ignore=ignore)
    code = (
        "import sys\n"
        "sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
        "from disen_ops.completeness import missing_parts; print(*missing_parts())"
    )
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert {"disen_ops.models", "report/style.css"} <= set(found.split())


def test_doctor_fails_on_an_incomplete_package(monkeypatch, capsys):
    monkeypatch.setattr(completeness, "UNIMPORTED", ("data/lost.json",))
    with pytest.raises(typer.Exit) as stop:
        doctor()
    assert stop.value.exit_code == 1
    assert "lacks data/lost.json" in capsys.readouterr().out
