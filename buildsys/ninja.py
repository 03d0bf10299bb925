"""Compiles and links one library through ninja, which rebuilds only what has changed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from buildsys.toolchain import BuildError


class Plan:
    """Paths stay relative, so that the objects hold good when the tree is copied or moved."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.objects: list[str] = []
        self.lines = [
            f"builddir = {folder.as_posix()}",
            "rule compile\n  command = $run -MMD -MF $out.d -c $in -o $out\n  depfile = $out.d",
            "  description = compiling $out",
            "rule link\n  command = $run $in $libraries -o $out\n  description = linking $out",
        ]
        folder.mkdir(parents=True, exist_ok=True)

    def compile(self, group: str, files: list[Path], command: list[str]) -> None:
        for file in files:
            target = (self.folder / group / file.parent.name / f"{file.name}.o").as_posix()
            self.objects.append(target)
            self.lines.append(f"build {target}: compile {file.as_posix()}")
            self.lines.append(f"  run = {_text(command)}")

    def generated(self, name: str, text: str) -> Path:
        """A source file, which keeps its date while its text is the same."""
        file = self.folder / name
        if not file.exists() or file.read_text("utf-8") != text:
            file.write_text(text, "utf-8")
        return file

    def link(self, name: str, command: list[str], libraries: list[str]) -> Path:
        """Runs the plan, and returns the library."""
        library = self.folder / name
        self.lines.append(f"build {library.as_posix()}: link {' '.join(self.objects)}")
        self.lines.append(f"  run = {_text(command)}\n  libraries = {_text(libraries)}\n")
        plan = self.generated("build.ninja", "\n".join(self.lines))
        places = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        if not (ninja := shutil.which("ninja", path=places)):
            raise BuildError("there is no ninja on PATH")
        jobs = ["-j", most] if (most := os.environ.get("MAX_JOBS")) else []
        lines = []
        with subprocess.Popen(
            [ninja, "-f", plan, *jobs], stdout=subprocess.PIPE, text=True, errors="replace"
        ) as process:
            for line in process.stdout or ():
                sys.stdout.write(line)
                lines.append(line.strip())
        if process.returncode:
            raise BuildError(_cause(lines))
        return library


def _text(command: list[str]) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(command).replace("$", "$$")


def _cause(lines: list[str]) -> str:
    causes = [line for line in lines if re.search(r"(error|fatal)\s*:|not found", line)]
    causes += [line for line in lines if line.startswith("FAILED")]
    return causes[0][:300] if causes else "ninja failed"
