"""The CPU and CUDA libraries: their sources and flags, and what a failure means."""

import hashlib
import os
import platform
import runpy
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import pybind11

from buildsys import toolchain
from buildsys.ninja import Plan
from buildsys.toolchain import BuildError, Torch

CSRC, OBJECTS = Path("csrc"), Path("build/objects")  # pip's own is new each time
FLAGS = ["-std=c++20", "-O2", "-g0", "-fPIC", "-DNDEBUG", "-fvisibility=hidden", f"-I{CSRC}"]
FLAGS += ["-Wall", "-Wno-psabi"]
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # runs under any torch from 2.10 on
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
KERNEL_FLAGS += ["-Wno-maybe-uninitialized"]  # GCC 12 warns about its own AVX-512 headers
CUDA_FLAGS = ["-std=c++17", "-O3", "--extended-lambda", f"-I{CSRC}", "-DDISEN_BACKEND=gpu"]
CUDA_FLAGS += ["-Xcompiler=-fPIC,-fvisibility=hidden"]

# Each CPU kernel is compiled once per instruction set; bindings/backends.cpp picks one at run time.
ISAS = {"baseline": ["-DDISEN_LANES=4"]}
if platform.machine() == "x86_64":
    ISAS["avx2"] = ["-DDISEN_LANES=8", "-mavx2", "-mfma"]
    ISAS["avx512"] = ["-DDISEN_LANES=16", "-mfma", "-mavx512f", "-mavx512vl", "-mavx512dq"]
    ISAS["avx512"] += ["-mavx512bf16"]  # only one intrinsic uses it, behind a check of its own

_stamps = runpy.run_path(str(Path(__file__).parents[1] / "disen_ops/common/stamps.py"))


def sources(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(CSRC.glob(pattern))]


def _words(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable) or default)


def _stamp(plan: Plan, kinds: list[str], *tools: object) -> list[Path]:
    stamp = {kind: _stamps["source_hash"](CSRC, kind) for kind in kinds}
    stamp["tools"] = hashlib.sha256(repr(tools).encode()).hexdigest()[:16]
    return [plan.generated("stamp.cpp", _stamps["as_source"](stamp))]


def build_cpu(torch: Torch | None) -> tuple[Path, str]:
    """The library, and a note on it."""
    if sys.platform != "linux":
        raise BuildError(f"the kernels need Linux, not {sys.platform}")
    if torch is None:
        raise BuildError("there is no torch to build against")
    compiler = _words("CXX", "c++")
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C++ compiler: {compiler[0]} is not on PATH")
    version = toolchain.output_of(*compiler, "--version").partition("\n")[0]
    command, plan = [*compiler, *_words("CXXFLAGS"), *FLAGS], Plan(OBJECTS / "cpu")

    module = CSRC / "bindings/module.cpp"
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    built_with = f'-DDISEN_TORCH_VERSION="{torch.version}"'
    plan.compile("module", [module], [*command, "-O1", *python, built_with])
    bindings = [file for file in sources("bindings/*.cpp") if file != module]
    plan.compile("ops", bindings, [*command, STABLE_ABI, f"-I{torch.folder}/include"])
    for name, flags in ISAS.items():
        kernels = sources("backend.cpp", "*/*_cpu.cpp")
        plan.compile(name, kernels, [*command, *KERNEL_FLAGS, f"-DDISEN_BACKEND={name}", *flags])
    plan.compile("stamp", _stamp(plan, ["cpu"], version, command, KERNEL_FLAGS, ISAS), command)
    libraries = [f"-L{torch.folder}/lib", "-ltorch_cpu", "-ldl"]
    library = plan.link("_C.so", [*compiler, "-shared", *_words("LDFLAGS")], libraries)
    return library, f"built for {', '.join(ISAS)}, with {version} and torch {torch.version}"


def build_cuda(torch: Torch | None, *, is_in_place: bool) -> tuple[Path, str]:
    """The kernels use no torch header, so nvcc alone builds them, whatever torch's CUDA version."""
    force = os.environ.get("FORCE_CUDA")
    if force == "0":
        raise BuildError("FORCE_CUDA=0")
    is_portable = force == "1" and not is_in_place  # a wheel, perhaps for other machines
    present = torch.gpus() if torch and not is_portable else []
    if not present and force != "1":
        raise BuildError("torch saw no GPU, and FORCE_CUDA=1 was not set")
    nvcc = toolchain.find_nvcc()
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    codes, left_out = toolchain.architectures(asked, present, toolchain.supported_gpus(nvcc))
    if left_out:
        print(f"disen_ops: warning: {left_out}", file=sys.stderr)
    targets = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
    targets.append(f"-gencode=arch=compute_{codes[-1]},code=compute_{codes[-1]}")
    command, plan = [nvcc, *CUDA_FLAGS, *targets], Plan(OBJECTS / "cuda")
    plan.compile("kernels", sources("backend.cpp", "*/*.cu"), command)
    version = toolchain.output_of(nvcc, "--version")
    plan.compile("stamp", _stamp(plan, ["cpu", "cuda"], version, command[1:]), command)
    # With the runtime inside it, the library needs a driver but no toolkit.
    library = plan.link(_stamps["CUDA_LIBRARY"], [nvcc, "-shared", "--cudart=static", *targets], [])
    names = ", ".join(f"sm_{code}" for code in codes)
    return library, f"built for {names} and later GPUs" + (f"; {left_out}" if left_out else "")


def install(module: Path, torch: Torch | None, *, is_in_place: bool, is_strict: bool) -> None:
    """Puts the libraries at and beside `module`, with notes on what was built.

    The package works without them, so a failure is fatal only if `is_strict` or FORCE_CUDA=1.
    """
    force = os.environ.get("FORCE_CUDA", "")
    if force not in ("", "0", "1"):
        raise SystemExit(f"disen_ops: FORCE_CUDA must be 0 or 1, not {force!r}")
    notes = []

    def attempt(kind: str, target: Path, build: Callable[[], tuple[Path, str]], must: bool) -> None:
        try:
            library, note = build()
        except BuildError as error:
            if must:
                raise SystemExit(f"disen_ops: cannot build the {kind} kernels: {error}") from None
            library, note = None, f"not built: {error}"
        target.unlink(missing_ok=True)  # never left stale, nor overwritten while it is mapped
        if library:
            shutil.copy(library, target)
        notes.append(f"{kind} kernels {note}")

    def cuda() -> tuple[Path, str]:
        if not module.exists():
            raise BuildError("they need the CPU library")
        return build_cuda(torch, is_in_place=is_in_place)

    module.parent.mkdir(parents=True, exist_ok=True)
    attempt("CPU", module, lambda: build_cpu(torch), is_strict or force == "1")
    attempt("CUDA", module.with_name(_stamps["CUDA_LIBRARY"]), cuda, force == "1")
    module.with_name(_stamps["NOTES"]).write_text("".join(f"{note}\n" for note in notes))
    print(*(f"disen_ops: {note}" for note in notes), sep="\n", file=sys.stderr)
