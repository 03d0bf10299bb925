"""Joins buildsys/ to setuptools. The package's metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from buildsys import libraries, toolchain


class Build(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(libraries.CPU_LIBRARY))

    def run(self) -> None:
        libraries.install(
            Path(self.get_ext_fullpath("disen_ops._C")),
            toolchain.find_torch(),
            is_in_place=bool(self.inplace),
            is_strict=bool(self.inplace) and not self.editable_mode,  # a developer's own call
        )


class Wheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The libraries use nothing of Python's, so a wheel depends only on the system."""
        return "py3", "none", super().get_tag()[2]


# models/ is named outright: the link to it in disen_ops/ does not survive an sdist.
packages = find_packages(include=["disen_ops*"], exclude=["disen_ops.models*"])
packages += [f"disen_ops.{name}" for name in find_packages(include=["models*"])]

setup(
    packages=packages,
    package_dir={"disen_ops": "disen_ops", "disen_ops.models": "models"},
    ext_modules=[Extension("disen_ops._C", [], optional=True)],
    cmdclass={"build_ext": Build, "bdist_wheel": Wheel},
)
