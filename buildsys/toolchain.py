"""Finds torch and the C++ compiler, and reads what the environment asks of the build."""

import dataclasses
import os
import re
import runpy
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

Version = tuple[int, ...]
OLDEST_TORCH = (2, 10)


class BuildError(Exception):
    """Why a library was not built, in one line."""


@dataclasses.dataclass(frozen=True)
class Torch:
    """An installed torch. The build needs only its files, and never imports it."""

    folder: Path
    version: str
    cuda: Version | None

    def gpus(self) -> list[int]:
        """The architectures that it sees, such as 80."""
        if not self.cuda:
            return []
        code = (
            f"import sys; sys.path.append({str(self.folder.parent)!r}); import torch\n"
            "for i in range(torch.cuda.device_count()):\n"
            "    print('sm_%d%d' % torch.cuda.get_device_capability(i))"
        )
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        return architectures_in(done.stdout)


def find_torch() -> Torch | None:
    """The user's torch, which an isolated build hides. Using it saves downloading another."""
    own = [*sys.path, sysconfig.get_path("platlib"), *site.getsitepackages([sys.prefix])]
    # uv and `build` run this in an environment of their own, and uv resets VIRTUAL_ENV, but the
    # activated one is still on PATH. These are guesses, so an old torch in them is passed over.
    prefixes = [str(Path(folder).parent) for folder in os.get_exec_path()]
    prefixes += [f"{os.environ.get('PWD', '.')}/.venv", sys.base_prefix]
    guesses = [*site.getsitepackages(prefixes), site.getusersitepackages()]
    for place in own + guesses:
        folder = Path(place).resolve() / "torch"
        if not (folder / "version.py").is_file():
            continue
        facts = runpy.run_path(str(folder / "version.py"))
        version = facts["__version__"]
        if version_in(version) >= OLDEST_TORCH:
            return Torch(folder, version, version_in(facts.get("cuda") or "") or None)
        if place in own:
            raise SystemExit(
                f"disen_ops needs torch {dotted(OLDEST_TORCH)} or later, but {folder} is {version};"
                " upgrade it first"
            )
    return None


def find_compiler() -> tuple[list[str], str]:
    """Its command, and the line in which it names itself."""
    compiler = words("CXX") or ["c++"]
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C++ compiler: {compiler[0]} is not on PATH")
    return compiler, output_of(*compiler, "--version").partition("\n")[0]


def force_cuda() -> bool | None:
    force = os.environ.get("FORCE_CUDA", "")
    if force not in ("", "0", "1"):
        raise SystemExit(f"disen_ops: FORCE_CUDA must be 0 or 1, not {force!r}")
    return force == "1" if force else None


def words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, "").replace(os.sep, "/"))


def output_of(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from None


def version_in(text: str) -> Version:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def architectures_in(text: str) -> list[int]:
    return sorted({int(code) for code in re.findall(r"sm_(\d+)", text)})
