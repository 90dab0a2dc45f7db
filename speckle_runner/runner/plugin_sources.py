"""The source files of custom tasks, solvers and priors, which a resumed run compares by hash."""

import ast
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from speckle_runner.settings.run import RunSettings

INSTALLED_DIRECTORIES = (*site.getsitepackages(), site.getusersitepackages())
OWN_PACKAGE = __name__.partition(".")[0]


def find_plugin_sources(settings: RunSettings) -> dict[str, list[Path]]:
    """Map each top-level module or package of custom code to its source files.

    The modules that custom code imports are included, unless they are installed libraries.
    """
    classes = (*type(settings.task).__mro__, *type(settings.solver).__mro__)
    modules = [cls.__module__ for cls in classes]
    for key in ("prior", "R"):
        if isinstance(name := getattr(settings.solver, key, None), str) and "." in name:
            modules.append(name.partition(":")[0])
    roots = {module.partition(".")[0] for module in modules}
    pending, visited = set(roots), {OWN_PACKAGE, "__main__", *sys.stdlib_module_names}
    sources = {}
    while pending := pending - visited:
        visited.add(name := pending.pop())
        paths, is_installed = _find_source_files(name, name in roots)
        if paths:
            sources[name] = paths
        if not is_installed:
            pending.update(imported for path in paths for imported in _iter_imports(path))
    return dict(sorted(sources.items()))


def _find_source_files(name: str, include_installed: bool) -> tuple[list[Path], bool]:
    """Return the files of a top-level module without importing it, and whether it is installed."""
    try:
        spec = find_spec(name)
    except ValueError:  # The module was created at run time.
        spec = None
    if spec is None:
        return [], False
    locations = [Path(path) for path in spec.submodule_search_locations or [spec.origin or name]]
    is_installed = any(map(locations[0].is_relative_to, INSTALLED_DIRECTORIES))
    if is_installed and not include_installed:
        return [], True
    paths = (path for location in locations for path in (location, *location.rglob("*.py")))
    return sorted(filter(Path.is_file, paths)), is_installed


def _iter_imports(path: Path) -> Iterator[str]:
    """Yield the top-level name of each absolute import, including those inside functions."""
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
