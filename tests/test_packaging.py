"""The lists in `pyproject.toml` that determine the contents of the wheel."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    present = [path.parent.relative_to(ROOT) for path in ROOT.glob("speckle_runner/**/__init__.py")]
    assert set(listed) == {".".join(path.parts) for path in present} | {"speckle_runner.conf"}


def test_every_data_file_is_listed_for_the_wheel():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = [path.parent for path in ROOT.glob("speckle_runner/**/__init__.py")]
    patterns = setup["package-data"]["*"]
    listed = {
        path for package in packages for pattern in patterns for path in package.glob(pattern)
    }
    files = {
        path
        for path in ROOT.glob("speckle_runner/**/[!.]*.*")
        if path.suffix not in (".py", ".pyc")
    }
    assert files == listed
