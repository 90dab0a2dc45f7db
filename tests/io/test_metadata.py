import numpy as np
import pytest
import rasterio
import tifffile

from speckle_runner.io.metadata import Change, drop_stale_metadata
from tests.support.scenes import add_speckle, apply_lee, despeckle_file, write_raster

TAGS = {"SCALE": "0.001", "BOUNDING_BOX": "[0, 0, 1, 1]", "POLARIZATIONS": "VV,VH", "ORBIT": "7"}


@pytest.mark.parametrize(
    ("scale", "settings", "dropped"),
    [
        (1, {}, set()),
        (1e-3, {}, {"SCALE"}),
        (1, {"window": [8, 8, 48, 48]}, {"BOUNDING_BOX"}),
        (1, {"bands": [2]}, {"POLARIZATIONS"}),
    ],
)
def test_only_the_tags_that_become_untrue_are_dropped(rng, scale, settings, dropped):
    write_raster("s.tif", add_speckle(rng), add_speckle(rng), attributes={"scales": (scale,) * 2})
    with rasterio.open("s.tif", "r+") as file:
        file.update_tags(**TAGS)
    with rasterio.open(despeckle_file("s.tif", domain="intensity", **settings).path) as file:
        assert TAGS.keys() - file.tags().keys() == dropped


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}])
def test_result_of_one_page_does_not_describe_the_stack(rng, options):
    pages = np.array([add_speckle(rng) for _ in range(5)])
    tifffile.imwrite("s.tif", pages, photometric="minisblack", **options)
    result = tifffile.imread(despeckle_file("GTIFF_DIR:1:s.tif", domain="intensity").path)
    np.testing.assert_allclose(result, apply_lee(pages[0]), rtol=1e-5)


def test_unpacking_keeps_the_scale_factor_of_a_projection():
    kept = {"crs": rasterio.CRS.from_epsg(32633).to_wkt(), "slope_correction": "yes"}
    stale = {"comment": "multiply by scale_factor", "VV#scaling_offset": 3}
    assert drop_stale_metadata(kept | stale, Change.STORAGE | Change.SCALING) == kept
