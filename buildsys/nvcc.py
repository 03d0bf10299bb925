"""Finds an nvcc that suits this machine, or says how to get one, and chooses the GPUs to build for.

The kernels use no torch header, so nvcc need not be of torch's own CUDA version. But its runtime
goes into the library, and needs a driver of the same major version or a later one.
"""

import ctypes
import dataclasses
import os
import re
import shutil
import sys
from pathlib import Path

from buildsys import toolchain
from buildsys.toolchain import BuildError, Torch, Version, dotted

OLDEST = (11, 8)  # the first with `movmatrix`
OLDEST_GPU = 75
PACKAGES = "cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]"  # nvcc alone would take the newest of the rest
_FIRST_ON_PIP = (13, 0)  # the packages of CUDA 12 hold only ptxas
_USUAL_HOME = "/usr/local/cuda"
_FAMILIES = {"turing": "7.5", "ampere": "8.0", "ada": "8.9", "hopper": "9.0"}
_FAMILIES["blackwell"] = "10.0 12.0"


@dataclasses.dataclass(frozen=True)
class Nvcc:
    path: Path
    version: Version

    def link_flags(self) -> list[str]:
        """pip's packages keep the runtime in lib/, where nvcc does not look."""
        folder = self.path.parents[1] / "lib"
        return [f"-L{folder}"] if (folder / "libcudart_static.a").exists() else []

    def supported_gpus(self) -> list[int]:
        known = toolchain.architectures_in(toolchain.output_of(str(self.path), "--list-gpu-code"))
        return [code for code in known if code >= OLDEST_GPU]


def require_wanted(torch: Torch) -> None:
    """The kernels are built wherever torch is a CUDA build, unless FORCE_CUDA decides."""
    force = toolchain.force_cuda()
    if force is False:
        raise BuildError("FORCE_CUDA=0")
    if not torch.cuda and not force:
        raise BuildError("torch is no CUDA build, and FORCE_CUDA=1 was not set")
    if sys.platform != "linux":
        raise BuildError("they need Linux")


def requirements(torch: Torch) -> list[str]:
    """What the installer must fetch for the CUDA kernels to be built."""
    try:
        require_wanted(torch)
    except BuildError:
        return []
    try:
        find(torch)
    except BuildError:
        if (version := _version_to_get(torch)) >= _FIRST_ON_PIP:
            return [_requirement(version)]
    return []


def find(torch: Torch) -> Nvcc:
    """The system's if it suits, or else pip's. The error gives a command that gets one."""
    driver, faults = driver_version(), []
    for path in _candidates(torch):
        release = re.search(r"release (\S+)", toolchain.output_of(str(path), "--version"))
        version = toolchain.version_in(release[1] if release else "0.0")
        if version < OLDEST:
            faults.append(f"{path} is {dotted(version)}, and they need {dotted(OLDEST)} or later")
        elif driver and version[0] > max(driver, torch.cuda or driver)[0]:
            faults.append(f"{path} is {dotted(version)}, too new for a {dotted(driver)} driver")
        else:
            return Nvcc(path, version)
    if (version := _version_to_get(torch)) >= _FIRST_ON_PIP:
        command = f'pip install "{_requirement(version)}"'
    else:
        command = f"conda install -c conda-forge cuda-nvcc={dotted(version)}"
    raise BuildError(f"{faults[0] if faults else 'there is no nvcc'}; get one with `{command}`")


def driver_version() -> Version | None:
    """The newest CUDA that this machine's driver runs. A forced build may be for other machines."""
    if toolchain.force_cuda():
        return None
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def _candidates(torch: Torch) -> list[Path]:
    home = os.environ.get("CUDA_HOME")
    places = f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:{_USUAL_HOME}/bin"
    found = [Path(system)] if (system := shutil.which("nvcc", path=places)) else []
    for packages in (*map(Path, sys.path), torch.folder.parent):
        found += packages.glob("nvidia/cu*/bin/nvcc")
    return found


def _version_to_get(torch: Torch) -> Version:
    """torch's own, unless pip lacks that and has one that the driver runs."""
    if not torch.cuda or torch.cuda < _FIRST_ON_PIP <= (driver_version() or torch.cuda):
        return _FIRST_ON_PIP
    return torch.cuda


def _requirement(version: Version) -> str:
    return f"{PACKAGES}=={dotted(version)}.*"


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
