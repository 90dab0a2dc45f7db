"""The README's figure: four types of data, before and after processing."""

from pathlib import Path

import numpy as np
import tifffile

import speckle_runner as sr
from speckle_runner.datasets.builtin import load_camera
from speckle_runner.report.charts import Panel, draw_image_grid, save_figure
from speckle_runner.runner.metrics.no_reference import compute_display_range
from speckle_runner.studies.common import require_data
from speckle_runner.studies.real_scenes import load_rtc_sites

# A coastline with a town.
COAST_WINDOW = np.s_[:384, 300:684]


def draw_gallery(path: Path, data_dir: Path) -> None:
    """Save the figure. The two radar scenes are real, and the other two are simulated."""
    require_data([scene := data_dir / "sar" / "s1_slc_cint16.tif"])
    field = tifffile.imread(scene)[COAST_WINDOW]
    stack, image = next(load_rtc_sites(data_dir)), load_camera()
    hologram = sr.simulate(image, sr.Holography())
    measurements = sr.simulate(image, sr.Ormm(rate=0.25))
    backprojection, middle = sr.reconstruct(measurements, "average"), len(stack) // 2
    pairs = {
        "A radar scene": _to_display_db(abs(field) ** 2, sr.despeckle(field) ** 2),
        f"One of {len(stack)} dates": _to_display_db(
            stack[middle], sr.despeckle_series(stack, domain="intensity")[middle]
        ),
        "A hologram": ((abs(hologram["y"]) ** 2).mean(0), sr.reconstruct(hologram) ** 2),
        "A quarter of the data": (
            backprojection * image.mean() / backprojection.mean(),
            sr.reconstruct(measurements),
        ),
    }
    panels = {
        label: {title: Panel(pair[index]) for title, pair in pairs.items()}
        for index, label in enumerate(("Before", "After"))
    }
    save_figure(path, draw_image_grid(panels, side=2.1))


def _to_display_db(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert both intensities to dB, and map them to [0, 1] with the same display range."""
    first, second = (10 * np.log10(values.clip(1e-20, None)) for values in (before, after))
    middle, span = compute_display_range(second)
    return 0.5 + (first - middle) / span, 0.5 + (second - middle) / span
