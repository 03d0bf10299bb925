"""The CPU and CUDA libraries: their sources and flags, and what a failure means."""

import hashlib
import os
import platform
import runpy
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from buildsys import nvcc, toolchain
from buildsys.ninja import Plan
from buildsys.toolchain import BuildError, Torch

CSRC, OBJECTS = Path("csrc"), Path("build/objects")  # pip's own is new each time
FLAGS = ["-std=c++20", "-O2", "-g0", "-fPIC", "-DNDEBUG", "-fvisibility=hidden", f"-I{CSRC}"]
FLAGS += ["-Wall", "-Wno-psabi"]
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # runs under any torch from 2.10 on
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
GCC_FLAGS = ["-Wno-maybe-uninitialized"]  # GCC 12 warns about its own AVX-512 headers
if sys.platform == "win32":  # there GCC spills wide vectors to a stack that it has not aligned
    GCC_FLAGS += ["-Wa,-muse-unaligned-vector-move"]
CUDA_FLAGS = ["-std=c++17", "-O3", "--extended-lambda", f"-I{CSRC}", "-DDISEN_BACKEND=gpu"]
CUDA_FLAGS += ["-Xcompiler=-fPIC,-fvisibility=hidden"]

# Each CPU kernel is compiled once per instruction set; bindings/backends.cpp picks one at run time.
ISAS = {"baseline": ["-DDISEN_LANES=4"]}
if platform.machine() in ("x86_64", "AMD64"):
    ISAS["avx2"] = ["-DDISEN_LANES=8", "-mavx2", "-mfma"]
    ISAS["avx512"] = ["-DDISEN_LANES=16", "-mfma", "-mavx512f", "-mavx512vl", "-mavx512dq"]

_stamps = runpy.run_path(str(Path(__file__).parents[1] / "disen_ops/common/stamps.py"))
CPU_LIBRARY: str = _stamps["CPU_LIBRARY"]


def sources(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(CSRC.glob(pattern))]


def _stamp(plan: Plan, kinds: list[str], tools: object, **facts: str) -> list[Path]:
    stamp = {kind: _stamps["source_hash"](CSRC, kind) for kind in kinds} | facts
    stamp["tools"] = hashlib.sha256(repr(tools).encode()).hexdigest()[:16]
    return [plan.generated("stamp.cpp", _stamps["as_source"](stamp))]


def _linked_with(torch: Torch) -> list[str]:
    folder = torch.folder / "lib"
    if sys.platform == "win32":  # with MinGW's runtime inside, since few machines have it
        return [str(folder / "torch_cpu.lib"), "-static"]
    return [f"-L{folder}", "-ltorch_cpu"]


def build_cpu(torch: Torch | None) -> tuple[Path, str]:
    """The library, and a note on it."""
    if torch is None:
        raise BuildError("there is no torch to build against")
    compiler, version = toolchain.find_compiler()
    command, plan = [*compiler, *toolchain.words("CXXFLAGS"), *FLAGS], Plan(OBJECTS / "cpu")
    kernel_flags = KERNEL_FLAGS if "clang" in version else KERNEL_FLAGS + GCC_FLAGS

    bindings = sources("bindings/*.cpp")
    plan.compile("ops", bindings, [*command, STABLE_ABI, f"-I{torch.folder}/include"])
    for name, flags in ISAS.items():
        kernels = sources("backend.cpp", "*/*_cpu.cpp")
        plan.compile(name, kernels, [*command, *kernel_flags, f"-DDISEN_BACKEND={name}", *flags])
    tools = command, kernel_flags, ISAS
    stamp = _stamp(plan, ["cpu"], tools, compiler=version, torch=torch.version)
    plan.compile("stamp", stamp, command)
    linker = [*compiler, "-shared", *toolchain.words("LDFLAGS")]
    library = plan.link(CPU_LIBRARY, linker, _linked_with(torch))
    return library, f"built for {', '.join(ISAS)}, with {version} and torch {torch.version}"


def build_cuda(torch: Torch, *, is_in_place: bool) -> tuple[Path, str]:
    """The library, and a note on it. With no GPU in sight, it is built for every generation."""
    nvcc.require_wanted(torch)
    compiler = nvcc.find(torch)
    is_portable = toolchain.force_cuda() and not is_in_place  # a wheel, perhaps for other machines
    present = [] if is_portable else torch.gpus()
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    codes, left_out = nvcc.architectures(asked, present, compiler.supported_gpus())
    if left_out:
        print(f"disen_ops: warning: {left_out}", file=sys.stderr)
    targets = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
    targets.append(f"-gencode=arch=compute_{codes[-1]},code=compute_{codes[-1]}")

    command, plan = [str(compiler.path), *CUDA_FLAGS, *targets], Plan(OBJECTS / "cuda")
    plan.compile("kernels", sources("backend.cpp", "*/*.cu"), command)
    version = toolchain.dotted(compiler.version)
    plan.compile("stamp", _stamp(plan, ["cpu", "cuda"], command[1:], compiler=version), command)
    # With the runtime inside it, the library needs a driver but no toolkit.
    linker = [str(compiler.path), "-shared", "--cudart=static", *targets]
    library = plan.link(_stamps["CUDA_LIBRARY"], linker, compiler.link_flags())
    note = f"built for {', '.join(f'sm_{code}' for code in codes)} and later GPUs"
    return library, f"{note}, with nvcc {version}" + (f"; {left_out}" if left_out else "")


def install(module: Path, torch: Torch | None, *, is_in_place: bool, is_strict: bool) -> None:
    """Puts the libraries at and beside `module`, with notes on what was built.

    The package works without them, so a failure is fatal only if `is_strict` or FORCE_CUDA=1.
    """
    is_forced, notes = bool(toolchain.force_cuda()), []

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
        if torch is None or not module.exists():
            raise BuildError("they need the CPU library")
        return build_cuda(torch, is_in_place=is_in_place)

    module.parent.mkdir(parents=True, exist_ok=True)
    for earlier in module.parent.glob("_C.*"):  # one named for this Python would be loaded first
        earlier.unlink()
    attempt("CPU", module, lambda: build_cpu(torch), is_strict or is_forced)
    attempt("CUDA", module.with_name(_stamps["CUDA_LIBRARY"]), cuda, is_forced)
    module.with_name(_stamps["NOTES"]).write_text("\n".join([*notes, ""]), "utf-8")
    print(*(f"disen_ops: {note}" for note in notes), sep="\n", file=sys.stderr)
