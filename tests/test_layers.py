"""Import rules that import-linter cannot check: modules named in strings, and module cycles."""

import ast
import re
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]
LAYER_CONTRACT, *FORBIDDEN_CONTRACTS = CONTRACTS["contracts"]
SYNTAX_TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in ROOT.glob("speckle_runner/**/*.py")
}


def iter_imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"^speckle_runner\.(?!conf\b)[\w.]+", node.value)


def iter_internal_imports(tree):
    for name in iter_imported_names(tree):
        if name.partition(".")[0] == "speckle_runner":
            while name not in SYNTAX_TREES:
                name = name.rpartition(".")[0]
            yield name


IMPORTS = {module: set(iter_internal_imports(tree)) for module, tree in SYNTAX_TREES.items()}


def get_layer(module):
    return ".".join(module.split(".")[:2])


def test_imports_including_those_in_strings_satisfy_the_contracts():
    layers = [f"speckle_runner.{layer}" for layer in LAYER_CONTRACT["layers"]]
    # The top-level package exports the API, and so lies just above it.
    layers.insert(layers.index("speckle_runner.api"), "speckle_runner")
    forbidden = {
        (source, target)
        for contract in FORBIDDEN_CONTRACTS
        for source in contract["source_modules"]
        for target in contract["forbidden_modules"]
    }
    violations = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if layers.index(get_layer(other)) < layers.index(get_layer(module))
        or (get_layer(module), get_layer(other)) in forbidden
    ]
    assert not violations


def test_modules_form_no_import_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(SYNTAX_TREES)


def test_only_cli_imports_hydra_and_only_its_public_modules():
    for module, tree in SYNTAX_TREES.items():
        for name in iter_imported_names(tree):
            if name.startswith(("hydra", "omegaconf")):
                assert get_layer(module) == "speckle_runner.cli"
                assert "._" not in name


def test_api_and_gpu_check_import_no_library_that_gpu_images_lack():
    pending, visited = ["speckle_runner.api", "speckle_runner.studies.gpu_check"], set()
    while pending:
        module = pending.pop()
        statements = [
            node
            for node in SYNTAX_TREES[module].body
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        tree = ast.Module(statements, [])
        libraries = {name.partition(".")[0] for name in iter_imported_names(tree)}
        assert not libraries & {"hydra", "netCDF4", "pyproj", "pywt", "rasterio", "zarr"}, module
        visited.add(module)
        pending += {*iter_internal_imports(tree), module.rpartition(".")[0] or module} - visited
