"""Installs tl_trace.pth at the top of site-packages, which pyproject.toml has no setting for."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("tl_trace.pth", top)


setup(cmdclass={"build_py": BuildWithPth})
