import re
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import speckle_runner as sr
from speckle_runner.cli import report
from speckle_runner.version import VERSION

ROOT = Path(__file__).parents[1]


def test_api_page_examples_run():
    namespace = {}
    for block in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.S
    ):
        exec(block, namespace)
    assert namespace["despeckled"].shape == namespace["image"].shape


def test_every_key_and_option_is_documented():
    docs = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    for group in ("task", "solver"):
        for option in ROOT.glob(f"conf/{group}/*.yaml"):
            assert f"`{option.stem}`" in docs
            for key in re.findall(r"^ *([a-zA-Z]\w*):.*#", option.read_text("utf-8"), re.M):
                assert f"`{group}.{key}`" in docs


def test_relative_links_resolve():
    for page in [*ROOT.glob("*.md"), ROOT / "results/README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_stored_format_1_directory_opens_and_resumes(run_cli):
    shutil.copytree(ROOT / "tests/stored/format1", "old")
    assert report.main(["old"]) == 0
    stored = pd.read_csv("old/metrics.csv")
    assert stored.status.tolist() == ["ok", "ok"]
    command_line = (
        "-m solver=average task.block=4 task.L=2 crop=[96,64,8,8] seed=0,1 save_measurements=true"
    )
    pd.testing.assert_series_equal(
        run_cli(command_line, output="old").metrics.seconds, stored.seconds
    )
    reloaded = run_cli("task=multilook solver=average input=old/0/measurements")
    np.testing.assert_allclose(
        reloaded.load_array("camera"), np.load("old/0/arrays/camera.npy"), rtol=1e-4
    )


@pytest.mark.parametrize("name", sr.__all__)
def test_exported_name_has_docstring_that_covers_its_fields(name):
    exported = getattr(sr, name)
    assert not exported.__doc__.startswith(f"{name}("), "a dataclass's generated docstring"
    for field in fields(exported) if is_dataclass(exported) else ():
        assert re.search(rf"\b{field.name}\b", exported.__doc__), field.name


def test_citation_file_has_current_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == VERSION
