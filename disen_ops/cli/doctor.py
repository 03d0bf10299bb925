"""`doctor`: is this installation sound?"""

import platform

import torch
import typer

from disen_ops import backends, native
from disen_ops.backends import proof, selfcheck


def doctor() -> None:
    """Show the build, and check and time each op."""
    system = f"{platform.system()} {platform.machine()}"
    print(f"python           {platform.python_version()} on {system}")
    print(f"torch            {torch.__version__}, {torch.get_num_threads()} threads")
    if (library := native.library) is None:
        print("native library   missing, so the torch back end runs")
    else:
        built = f"torch {library.built_with_torch}, compiler {library.compiler}"
        print(f"native library   built with {built}")
        isas = ", ".join(library.available_isas())
        print(f"instruction set  {library.current_isa()} (of {isas})")
    for note in native.build_notes:
        print(f"build            {note}")
    devices = [torch.device("cpu")]
    if torch.cuda.is_available():
        devices.append(torch.device("cuda", torch.cuda.current_device()))
        lack = "" if "cuda" in native.device_types else "; no kernels, so the torch back end runs"
        print(f"cuda             {torch.cuda.get_device_name()}{lack}")
    else:
        print("cuda             no GPU")
    print(f"\n{'op':18} on   check   error    back end   kernel      ms  torch ms")
    is_sound = [_print_rows(device) for device in devices]
    if library is None or not all(is_sound):
        raise typer.Exit(1)


def _print_rows(device: torch.device) -> bool:
    """Whether the back ends in use are right, and no kernel is at fault."""
    is_kept = proof.is_needed(device)
    verdicts = proof.verdicts(device, afresh=True) if is_kept else proof.examine(device)
    errors, tolerance = selfcheck.relative_errors(device), proof.tolerance()
    for op, backend in backends.choices(device).items():
        check = "ok" if errors[op] < tolerance else "FAILED"
        verdict = verdicts.get(op, proof.Verdict("none"))
        times = f"{verdict.native_ms:7.2f} {verdict.torch_ms:9.2f}" if verdict.native_ms else ""
        row = f"{op:18} {device.type:4} {check:7} {errors[op]:.1e}  {backend:9}"
        print(f"{row}  {verdict.finding:6} {times}{verdict.cause}".rstrip())
    is_faulty = any(verdict.finding in proof.FAULTS for verdict in verdicts.values())
    return not is_faulty and all(error < tolerance for error in errors.values())
