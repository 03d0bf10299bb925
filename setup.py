"""Joins buildsys/ to setuptools. The package's metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from buildsys import libraries, toolchain

TORCH = toolchain.find_torch()


class Build(build_ext):
    def run(self) -> None:
        libraries.install(
            Path(self.get_ext_fullpath("disen_ops._C")),
            TORCH,
            is_in_place=bool(self.inplace),
            is_strict=bool(self.inplace) and not self.editable_mode,  # a developer's own call
        )


# models/ is named outright: the link to it in disen_ops/ does not survive an sdist.
packages = find_packages(include=["disen_ops*"], exclude=["disen_ops.models*"])
packages += [f"disen_ops.{name}" for name in find_packages(include=["models*"])]

setup(
    packages=packages,
    package_dir={"disen_ops": "disen_ops", "disen_ops.models": "models"},
    ext_modules=[Extension("disen_ops._C", [], optional=True)],
    cmdclass={"build_ext": Build},
    setup_requires=[] if TORCH else ["torch>=2.10"],
)
