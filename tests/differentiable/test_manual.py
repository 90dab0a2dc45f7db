"""The examples of `docs/gradients.md`, which assert their own results."""

import re
from pathlib import Path

import pytest
import torch

PAGE = (Path(__file__).parents[2] / "docs/gradients.md").read_text("utf-8")
*EXAMPLES, DEEPINV_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def test_examples_learn_a_matrix_and_differentiate_the_despeckler():
    namespace = {}
    exec("\n".join(EXAMPLES), namespace)
    assert namespace["u"].grad.isfinite().all()


def test_deepinv_example_reconstructs_its_image():
    pytest.importorskip("deepinv")
    torch.manual_seed(0)
    namespace = {"torch": torch}
    exec(DEEPINV_EXAMPLE, namespace)
    assert namespace["estimate"].shape == (16, 16)
