"""Builds the native library. The package's metadata is in pyproject.toml."""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup

CSRC = Path("csrc")
FLAGS = ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-Wall", "-Wno-psabi"]
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # runs under any torch from 2.10 on
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
KERNEL_FLAGS += ["-Wno-maybe-uninitialized"]  # GCC 12 warns about its own AVX-512 headers

# Each CPU kernel is compiled once per instruction set; bindings/backends.cpp picks one at run time.
ISAS = {"baseline": ["-DDISEN_LANES=4"]}
if platform.machine() == "x86_64":
    ISAS["avx2"] = ["-DDISEN_LANES=8", "-mavx2", "-mfma"]
    ISAS["avx512"] = ["-DDISEN_LANES=16", "-mfma", "-mavx512f", "-mavx512vl", "-mavx512dq"]
    ISAS["avx512"] += ["-mavx512bf16"]  # only one intrinsic uses it, behind a check of its own


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in CSRC.glob(pattern))


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which(
        "nvcc", path=f"{home}/bin" if home else f"{os.environ['PATH']}:/usr/local/cuda/bin"
    )


def cuda_architectures() -> list[str]:
    """From TORCH_CUDA_ARCH_LIST, else this machine's GPUs. Later GPUs run the newest as PTX."""
    import torch

    asked = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    present = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    codes = sorted(
        {int(f"{major}{minor}") for major, minor in asked or present or [(8, 0), (9, 0)]}
    )
    flags = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
    return [*flags, f"-gencode=arch=compute_{codes[-1]},code=compute_{codes[-1]}"]


def build_cuda(nvcc: str, folder: Path) -> Path:
    """The kernels use no torch header, so nvcc alone builds them, whatever torch's CUDA version."""
    flags = ["-std=c++17", "-O3", "--extended-lambda", f"-I{CSRC}", "-DDISEN_BACKEND=gpu"]
    flags += ["-Xcompiler=-fPIC,-fvisibility=hidden", *cuda_architectures()]
    objects = {
        f"{folder}/{Path(file).stem}.o": file for file in sources("backend.cpp") + sources("*/*.cu")
    }
    library = folder / "libdisen_cuda.so"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text(
        f"builddir = {folder}\n"
        f"rule compile\n  command = {shlex.join([nvcc, *flags])} -MMD -MF $out.d -c $in -o $out\n"
        "  depfile = $out.d\n"
        f"rule link\n  command = {shlex.quote(nvcc)} -shared $in -o $out\n"
        + "".join(f"build {target}: compile {file}\n" for target, file in objects.items())
        + f"build {library}: link {' '.join(objects)}\n"
    )
    subprocess.run(
        ["ninja", "-f", folder / "build.ninja", "-j", os.environ["MAX_JOBS"]], check=True
    )
    return library


def build_command() -> type:
    import pybind11
    import torch
    from torch.utils import cpp_extension

    class Build(cpp_extension.BuildExtension):
        """Compiles groups of sources, each with its own flags and its own ninja file."""

        def finalize_options(self) -> None:
            super().finalize_options()
            self.build_temp = "build/objects"  # pip's own is new each time, so never incremental
            self.force = True  # ninja decides what is stale

        def compile_group(self, name: str, files: list[str], flags: list[str]) -> list[str]:
            objects: list[str] = self.compiler.compile(
                files,
                output_dir=f"{self.build_temp}/{name}",
                extra_postargs=[*FLAGS, f"-I{CSRC.resolve()}", *flags],
            )
            return objects

        def build_extension(self, extension: Extension) -> None:
            module = "csrc/bindings/module.cpp"
            extension.sources = [file for file in sources("bindings/*.cpp") if file != module]
            extension.include_dirs = [str(CSRC.resolve()), *cpp_extension.include_paths()]
            extension.library_dirs = cpp_extension.library_paths()
            extension.extra_objects = self.compile_group(
                "module",
                [module],
                [
                    "-O1",
                    f"-I{pybind11.get_include()}",
                    f'-DDISEN_TORCH_VERSION="{torch.__version__}"',
                ],
            )
            for name, flags in ISAS.items():
                extension.extra_objects += self.compile_group(
                    name,
                    sources("backend.cpp") + sources("*/*_cpu.cpp"),
                    [*KERNEL_FLAGS, f"-DDISEN_BACKEND={name}", *flags],
                )
            super().build_extension(extension)

        def run(self) -> None:
            super().run()
            forced, nvcc = os.environ.get("FORCE_CUDA") == "1", find_nvcc()
            if forced and not nvcc:
                raise RuntimeError("FORCE_CUDA=1 needs nvcc on PATH, or CUDA_HOME")
            if nvcc and (forced or torch.cuda.is_available()):
                library = build_cuda(nvcc, Path(self.build_temp) / "cuda")
                beside = Path(self.get_ext_fullpath("disen_ops._C")).with_name(library.name)
                beside.unlink(missing_ok=True)  # a running process may have it mapped
                shutil.copy(library, beside)

    return Build


# An isolated build hides the installed torch. Using it saves downloading another.
sys.path.append(sysconfig.get_path("platlib"))
has_torch = importlib.util.find_spec("torch") is not None
os.environ.setdefault("MAX_JOBS", str(os.cpu_count() or 1))

setup(
    packages=find_packages(include=["disen_ops*"]),
    package_dir={"disen_ops": "disen_ops", "disen_ops.models": "models"},
    ext_modules=[
        Extension(
            "disen_ops._C",
            sources("bindings/*.cpp"),
            libraries=["torch_cpu", "dl"],
            extra_compile_args=[*FLAGS, STABLE_ABI],
            language="c++",
        )
    ],
    cmdclass={"build_ext": build_command()} if has_torch else {},
    setup_requires=[] if has_torch else ["torch>=2.10", "numpy"],
)
