"""Display names of keys and columns, for table headers and axis labels."""

from collections.abc import Iterable, Mapping

from speckle_runner.io.output.directory import NOT_APPLICABLE

DISPLAY_NAMES = {
    "psnr": "PSNR (dB)",
    "ssim": "SSIM",
    "seconds": "Time (s)",
    "enl_before": "ENL before",
    "enl_after": "ENL after",
    "cnr": "CNR",
    "gcnr": "gCNR",
    "images": "Image",
    "vartheta": "ϑ",
    "task.L": "Looks",
    "task.alpha": "α",
    "task.sigma": "σ",
    "task.sigma_z": "Additive noise",
    "task.sigma_w": "Speckle σ",
    "solver.lam": "λ",
    "solver.eta": "η",
    "solver.beta": "β",
    "solver.vartheta": "ϑ",
    "solver.T": "Iterations",
    "solver.T_inner": "Inner iterations",
    "solver.tol": "Tolerance",
    "solver.tol_inner": "Inner tolerance",
}


def format_key(key: str) -> str:
    """Return the display name of `key`. A one-letter symbol such as `r` keeps its case."""
    name = key.removeprefix("task.").removeprefix("solver.").replace("_", " ")
    is_symbol = len(name.partition(" ")[0]) == 1
    return DISPLAY_NAMES.get(key, name if is_symbol else name[:1].upper() + name[1:])


def format_value(value: object) -> str:
    """Format a swept value, with up to six significant digits."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_key_value(key: str, value: object) -> str:
    """Format "Key = value", or only the value if it names a task, solver or experiment."""
    is_name = key in ("task", "solver", "experiment")
    return format_value(value) if is_name else f"{format_key(key)} = {format_value(value)}"


def format_key_values(
    labels: Mapping[str, object], keys: Iterable[str], separator: str = ", "
) -> str:
    """Join the swept values of those `keys` that apply to a job."""
    applicable = (key for key in keys if labels[key] != NOT_APPLICABLE)
    return separator.join(format_key_value(key, labels[key]) for key in applicable)
