"""`doctor`: is this installation sound?"""

import platform

import torch
import typer

from disen_ops import native, selfcheck

_TOLERANCE = 1e-4


def doctor() -> None:
    """Show the build, and check each kernel against its reference."""
    print(
        f"python           {platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    print(f"torch            {torch.__version__}, {torch.get_num_threads()} threads")
    if (library := native.library) is None:
        print("native library   missing; run `pip install -e .` in the disen_ops checkout")
        raise typer.Exit(1)
    print(
        f"native library   built with torch {library.built_with_torch}, compiler {library.compiler}"
    )
    print(f"instruction set  {library.current_isa()} (of {', '.join(library.available_isas())})")
    devices = ["cpu"]
    if not torch.cuda.is_available():
        print("cuda             no GPU")
    elif "cuda" in native.device_types:
        print(f"cuda             {torch.cuda.get_device_name()}")
        devices.append("cuda")
    else:
        print("cuda             no kernels, so the reference runs; rebuild with FORCE_CUDA=1")
    errors = {(op, d): error for d in devices for op, error in selfcheck.relative_errors(d).items()}
    for (op, device), error in errors.items():
        verdict = "ok" if error < _TOLERANCE else "FAILED"
        print(f"{op:18} {device:4} {verdict:6} relative error {error:.1e}")
    if not all(error < _TOLERANCE for error in errors.values()):
        raise typer.Exit(1)
