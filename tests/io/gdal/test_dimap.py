from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile

import speckle_runner as sr
from speckle_runner.io.open import list_dependent_files
from tests.support.scenes import (
    REFLECTIVITY,
    add_speckle,
    apply_lee,
    despeckle_file,
    read_all_bands,
    write_raster,
)


def format_elements(**values):
    return "".join(f"<{key}>{value}</{key}>" for key, value in values.items())


def format_dimap(names, extra_elements=""):
    bands = "".join(
        format_elements(
            Spectral_Band_Info=format_elements(
                BAND_INDEX=index,
                BAND_NAME=name,
                PHYSICAL_UNIT="intensity" if "VV" in name else "",
                NO_DATA_VALUE_USED="true",
                NO_DATA_VALUE=-5,
                VIRTUAL_BAND=str(name == "virtual").lower(),
            )
        )
        for index, name in enumerate(names)
    )
    return format_elements(
        Dimap_Document=format_elements(Image_Interpretation=bands) + extra_elements
    )


def test_snap_geotiff_provides_band_names_and_nodata(rng):
    image = add_speckle(rng, np.stack([REFLECTIVITY, REFLECTIVITY]))
    image[0, 3, 3] = -5
    document = format_dimap(["Sigma0_VV", "virtual", "elevation"])
    tifffile.imwrite("s.tif", image, planarconfig="separate", extratags=[(65000, "s", 0, document)])
    result = despeckle_file("s.tif")
    with rasterio.open(result.path) as file:
        assert file.descriptions == ("Sigma0_VV", "elevation")
    assert result.bands[0].mask.sum() == 1
    np.testing.assert_array_equal(result.bands[1], image[1])


@pytest.mark.parametrize("is_geocoded", [True, False])
def test_dimap_product_is_read_with_its_georeferencing(rng, is_geocoded):
    Path("s.data").mkdir()
    image, grid = add_speckle(rng), np.arange(6, dtype="f4").reshape(2, 3)
    for name, values in {"Sigma0_VV": image, "latitude": 45 + grid, "longitude": 9 + grid}.items():
        write_raster(f"s.data/{name}.img", values, driver="ENVI", georeferencing={})
    access = format_elements(
        Data_File='<DATA_FILE_PATH href="s.data/Sigma0_VV.hdr"/>' + format_elements(BAND_INDEX=0)
    )
    grids = ""
    for index, name in enumerate(["latitude", "longitude"]):
        number = format_elements(TIE_POINT_GRID_INDEX=index)
        access += format_elements(
            Tie_Point_Grid_File=f'<TIE_POINT_GRID_FILE_PATH href="s.data/{name}.hdr"/>{number}'
        )
        steps = format_elements(
            TIE_POINT_GRID_NAME=name, OFFSET_X=0.5, OFFSET_Y=0.5, STEP_X=48, STEP_Y=64
        )
        grids += format_elements(Tie_Point_Grid_Info=number + steps)
    extra_elements = format_elements(Data_Access=access, Tie_Point_Grids=grids)
    if is_geocoded:
        extra_elements += format_elements(
            Coordinate_Reference_System=format_elements(WKT=rasterio.CRS.from_epsg(4326).to_wkt()),
            Geoposition=format_elements(IMAGE_TO_MODEL_TRANSFORM="0.1,0,0,-0.2,9,45"),
        )
    Path("s.dim").write_text(format_dimap(["Sigma0_VV", "virtual"], extra_elements))
    with rasterio.open(despeckle_file("s.dim").path) as file:
        np.testing.assert_allclose(file.read(), [apply_lee(image)], rtol=1e-5)
        if is_geocoded:
            assert file.transform[:6] == (0.1, 0, 9, 0, -0.2, 45)
        else:
            assert [(p.row, p.col, p.x, p.y) for p in file.gcps[0]][-1] == (64.5, 96.5, 14, 50)
    assert "Sigma0_VV.img" in [file.name for file in list_dependent_files(Path("s.dim"))]
    Path("s.dim").write_text(Path("s.dim").read_text().replace("s.data/S", "../S"))
    with pytest.raises(sr.InputError, match="outside the product"):
        despeckle_file("s.dim")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("VV.raw >= -1 &amp;&amp; !nan(VV)", [np.nan, 9.5, 10, 12.5]),
        ("VV &lt; 10 or abs(VV - 12) == 0.5", [-40, 9.5, np.nan, 12.5]),
        ("flags.LAND", [-40, 9.5, 10, 12.5]),
    ],
)
def test_signed_bytes_and_valid_pixel_expressions_are_decoded(caplog, expression, expected):
    Path("s.data").mkdir()
    write_raster("s.data/VV.img", np.array([[-100, -1, 0, 5]], "i1").view("u1"), driver="ENVI")
    data_file = '<DATA_FILE_PATH href="s.data/VV.hdr"/>' + format_elements(BAND_INDEX=0)
    fields = format_elements(
        DATA_TYPE="int8", SCALING_FACTOR=0.5, SCALING_OFFSET=10, VALID_MASK_TERM=expression
    )
    document = format_dimap(
        ["VV"], format_elements(Data_Access=format_elements(Data_File=data_file))
    )
    Path("s.dim").write_text(document.replace("<BAND_NAME>", fields + "<BAND_NAME>"))
    np.testing.assert_array_equal(read_all_bands("s.dim"), [[expected]])
    assert ("is ignored" in caplog.text) == ("flags" in expression)
