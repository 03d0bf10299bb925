"""Finds torch and nvcc, and chooses the GPUs to compile for."""

import dataclasses
import os
import re
import runpy
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

OLDEST_TORCH = (2, 10)
OLDEST_GPU = 75
_FAMILIES = {"turing": "7.5", "ampere": "8.0", "ada": "8.9", "hopper": "9.0"}
_FAMILIES["blackwell"] = "10.0 12.0"


class BuildError(Exception):
    """Why a library was not built, in one line."""


@dataclasses.dataclass(frozen=True)
class Torch:
    """An installed torch. The build needs only its files, and never imports it."""

    folder: Path
    version: str
    has_cuda: bool

    def gpus(self) -> list[int]:
        """The architectures that it sees, such as 80."""
        if not self.has_cuda:
            return []
        code = (
            f"import sys; sys.path.append({str(self.folder.parent)!r}); import torch\n"
            "for i in range(torch.cuda.device_count()):\n"
            "    print('sm_%d%d' % torch.cuda.get_device_capability(i))"
        )
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        return _architectures_in(done.stdout)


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
        if tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_TORCH:
            return Torch(folder, version, bool(facts.get("cuda")))
        if place in own:
            raise SystemExit(
                f"disen_ops needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or later, but {folder}"
                f" is {version}; upgrade it first"
            )
    return None


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    places = f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    if nvcc := shutil.which("nvcc", path=places):
        return nvcc
    raise BuildError(f"there is no nvcc in {places}" if home else "there is no nvcc on PATH")


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from None


def supported_gpus(nvcc: str) -> list[int]:
    known = _architectures_in(output_of(nvcc, "--list-gpu-code"))
    if supported := [code for code in known if code >= OLDEST_GPU]:
        return supported
    raise BuildError(f"{nvcc} knows no architecture from sm_{OLDEST_GPU} on")


def architectures(asked: str, present: list[int], supported: list[int]) -> tuple[list[int], str]:
    """What to compile for, and what was left out.

    That is `asked`, in the form of TORCH_CUDA_ARCH_LIST; else `present`; else the first of each
    generation, whose code the rest of that generation runs too.
    """
    words = re.findall(r"[^;,\s]+", asked.lower().replace("+ptx", ""))
    words = " ".join(_FAMILIES.get(word, word) for word in words).split()
    words = words or [f"{code // 10}.{code % 10}" for code in present]
    if not words:
        return sorted({code // 10: code for code in reversed(supported)}.values()), ""
    chosen, left_out = set(), []
    for word in words:
        match = re.fullmatch(r"(\d+)\.(\d)[af]?", word)
        code = int(match[1] + match[2]) if match else 0
        if code not in supported:
            left_out.append(word)
        if earlier := [known for known in supported if known <= code]:
            chosen.add(earlier[-1])  # a GPU that nvcc does not know runs an earlier one's code
    limits = f"the kernels and this nvcc support sm_{supported[0]} to sm_{supported[-1]}"
    if not chosen:
        raise BuildError(f"{limits}, not {', '.join(left_out)}")
    return sorted(chosen), f"left out {', '.join(left_out)}: {limits}" if left_out else ""


def _architectures_in(text: str) -> list[int]:
    return sorted({int(code) for code in re.findall(r"sm_(\d+)", text)})
