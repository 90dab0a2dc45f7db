from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.control import GroundControlPoint

from speckle_runner.io.open import list_dependent_files
from tests.support.scenes import GEOREFERENCING, add_speckle, despeckle_file, write_raster


@pytest.mark.parametrize(("name", "world_file"), [("s.png", "s.pgw"), ("s.tif", "s.tfw")])
def test_world_file_georeferences_the_result(rng, name, world_file):
    Image.fromarray((255 * np.sqrt(add_speckle(rng)).clip(0, 1)).astype("u1")).save(name)
    Path(world_file).write_text("10\n0\n0\n-10\n500005\n4999995\n")
    Path("s.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    with rasterio.open(despeckle_file(name).path) as file:
        assert (file.crs.to_epsg(), file.transform) == (32633, GEOREFERENCING["transform"])
    assert {file.name for file in list_dependent_files(Path(name))} == {name, world_file, "s.prj"}


@pytest.mark.parametrize("side", [2, 105])
def test_control_points_are_preserved_for_any_count(rng, side):
    grid = np.linspace(0, 64, side)
    points = [GroundControlPoint(r, c, 9 + c / 1e3, 45 - r / 1e3) for r in grid for c in grid]
    write_raster("s.tif", add_speckle(rng), georeferencing={"gcps": points, "crs": "EPSG:4326"})
    with rasterio.open("s.tif", "r+") as file:
        file.update_tags(AREA_OR_POINT="Point")
    path = despeckle_file("s.tif", domain="intensity").path
    with rasterio.open("s.tif") as before, rasterio.open(path) as after:
        expected, actual = ([(p.row, p.col, p.x) for p in file.gcps[0]] for file in (before, after))
        assert after.tags() == before.tags()
    assert len(actual) == side**2
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert not list(path.parent.glob(".*"))
