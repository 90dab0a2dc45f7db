"""Sphinx configuration. `make docs` uses the repository root as the source directory."""

import re

from sphinx.application import Sphinx

from speckle_runner.version import VERSION

project = "speckle-runner"
release = VERSION
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs", "docs/*", "results", "results/README.md", "results/reference**"]
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_param = False
html_theme = "furo"
html_show_copyright = False


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Build the sidebar from the README's table of pages, and leave the result tables out of it."""
    if name == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((.*?)\.(?:md|rst)\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "```"])
    elif name.startswith("results/"):
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def setup(app: Sphinx) -> None:
    """Register `add_navigation`."""
    app.connect("source-read", add_navigation)
