import gc
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from speckle_runner.cli.command import tune_process
from speckle_runner.cli.run import main
from speckle_runner.datasets.builtin import load_camera
from speckle_runner.report.charts import build_chart_figure
from tests.support.hydra_cache import cache_bundled_configs

tune_process()


def pytest_configure(config):
    config.addinivalue_line("markers", "render_charts: render the charts of reports to files")


def pytest_collection_finish():
    # Otherwise every full garbage collection traverses the objects of all imported modules.
    gc.freeze()


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str
    output_directory: Path

    @property
    def metrics(self):
        return pd.read_csv(self.output_directory / "metrics.csv", dtype={"image": str})

    @property
    def history(self):
        return pd.read_csv(self.output_directory / "history.csv")

    def load_array(self, name):
        return np.load(self.output_directory / "arrays" / f"{name}.npy")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPECKLE_DATA", str(tmp_path / "data"))


@pytest.fixture(scope="session", autouse=True)
def cache_hydra_composition():
    with pytest.MonkeyPatch.context() as monkeypatch:
        cache_bundled_configs(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def skip_chart_rendering(request, monkeypatch):
    """Build the figures of a report, but render them only in tests marked `render_charts`."""

    def build_without_rendering(chart, output_directory):
        build_chart_figure(chart, output_directory is not None)
        return b""

    if not request.node.get_closest_marker("render_charts"):
        monkeypatch.setattr("speckle_runner.report.build.draw_chart", build_without_rendering)


@pytest.fixture
def run_cli(tmp_path, capsys):
    """Run `speckle-run` in this process, into a new directory unless `output` is given."""
    run_indices = count()

    def run_command(command_line, *arguments, output=None):
        output_directory = tmp_path / (output or f"out{next(run_indices)}")
        exit_code = main([*command_line.split(), *arguments, f"output={output_directory}"])
        return CliResult(exit_code, *capsys.readouterr(), output_directory)

    return run_command


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def image():
    """A 64 × 64 image in [0, 1], quantised to 8 bits."""
    return np.rint(255 * load_camera()[32:160:2, 64:192:2]) / 255


@pytest.fixture
def save_png():
    def save_image(path, image):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(255 * image).astype(np.uint8)).save(path)

    return save_image


@pytest.fixture
def image_path(image, save_png):
    save_png("photo.png", image)
    return "photo.png"


@pytest.fixture
def disable_charts(monkeypatch):
    """Skip the report's charts, which take longer than a small job."""
    monkeypatch.setattr("speckle_runner.report.build.draw_chart", lambda *_: b"")


@pytest.fixture
def set_tile_size(monkeypatch):
    """Set the tile size of the pipeline and of the dask graph, for every device."""
    from speckle_runner.runner.tiles import TILE_LAYOUTS, TileLayout

    def set_layout(tile_size, tiles_per_window=TILE_LAYOUTS["cpu"].tiles_per_window):
        for device_type in TILE_LAYOUTS:
            monkeypatch.setitem(TILE_LAYOUTS, device_type, TileLayout(tile_size, tiles_per_window))

    return set_layout
