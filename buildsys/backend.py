"""setuptools' build back end, which also asks the installer for torch and nvcc if there is none."""

import sys

from setuptools.build_meta import *  # noqa: F403

from buildsys import nvcc, toolchain


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:  # type: ignore[no-redef]
    if torch := toolchain.find_torch():
        return nvcc.requirements(torch)
    needs = [f"torch>={toolchain.dotted(toolchain.OLDEST_TORCH)}"]
    if sys.platform == "linux" and toolchain.force_cuda() is not False:
        needs.append(nvcc.PACKAGES)  # the torch that pip picks there is a CUDA build, and pins them
    return needs


get_requires_for_build_editable = get_requires_for_build_wheel
