"""Each polarimetric format gives the same result as an array, in the format of the input."""

from contextlib import chdir
from pathlib import Path
from unittest.mock import ANY
from xml.etree import ElementTree

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import xarray
from PIL import Image
from rasterio.transform import Affine

import speckle_runner as sr
from speckle_runner.io.open import open_raster
from speckle_runner.io.polsar.polsarpro import open_directory
from speckle_runner.io.source import Window
from speckle_runner.numerics.hermitian_layout import list_elements, to_planes
from speckle_runner.tasks.polsar.simulation import PAULI, draw_looks

BOXCAR = "task=polsar solver=boxcar"
HEIGHT, WIDTH = 20, 24
TRANSFORM = Affine(10, 0, 500000, 0, -10, 4100000)
MAP_INFO = "map info = {UTM, 1, 1, 500000, 4100000, 10, 10, 33, North, WGS-84}\n"
CONFIG = f"Nrow\r\n{HEIGHT}\r\n---------\r\nNcol\r\n{WIDTH}\r\n---------\r\nPolarType\r\nfull\r\n"
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def draw_matrices(size, rng):
    measured = draw_looks(np.tile(np.eye(size) + 0.5, (HEIGHT, WIDTH, 1, 1)), 2, rng)
    measured[:3] = 0
    return measured


def draw_channels(count, rng):
    return rng.standard_normal((count, HEIGHT, WIDTH, 2)).astype("f4").view("c8")[..., 0]


def to_named_planes(values, letter="C"):
    names = [element.format_name(letter) for element in list_elements(values.shape[-1])]
    return dict(zip(names, to_planes(values), strict=True))


def to_complex_terms(values):
    return {"C11": values[..., 0, 0].real, "C12": values[..., 0, 1], "C22": values[..., 1, 1].real}


def compute_expected(values, letter="C"):
    return to_named_planes(sr.despeckle_covariance(values, "boxcar"), letter)


def assert_planes_close(actual, expected):
    for name, plane in expected.items():
        np.testing.assert_allclose(np.nan_to_num(actual[name]), plane, atol=1e-5, err_msg=name)


def write_envi(file, values, header):
    file.parent.mkdir(parents=True, exist_ok=True)
    values.tofile(file)
    if header:
        file.with_name(header).write_text(
            f"ENVI\nsamples = {values.shape[1]}\nlines = {len(values)}\nbands = 1\n"
            f"data type = {6 if values.dtype.kind == 'c' else 4}\n"
            f"byte order = {int(values.dtype == '>f4')}\n{MAP_INFO}"
        )


def write_directory(directory, bands, header="{}.bin.hdr"):
    for name, values in bands.items():
        write_envi(Path(directory, f"{name}.bin"), values, header.format(name))
    Path(directory, "config.txt").write_text(CONFIG, newline="")


def read_directory(directory, shape=(HEIGHT, WIDTH)):
    return {f.stem: np.fromfile(f, "<f4").reshape(shape) for f in directory.glob("*.bin")}


def write_tiff(path, bands):
    values = np.stack(list(bands.values()))
    profile = {
        "count": len(values),
        "dtype": values.dtype,
        "crs": "EPSG:32633",
        "transform": TRANSFORM,
    }
    with rasterio.open(path, "w", "GTiff", WIDTH, HEIGHT, **profile) as dataset:
        dataset.write(values)
        dataset.descriptions = list(bands)


def read_bands(path):
    with open_raster(path) as source:
        window = Window.from_shape(source.shape)
        return {
            source.get_band_info(band).name: source.read(band, window)
            for band in range(source.band_count)
        }


@pytest.mark.parametrize(
    ("kind", "header"), [("C2", "{}.bin.hdr"), ("T3", "{}.hdr"), ("C4", ""), ("C3", "{}.hdr")]
)
def test_polsarpro_directory_keeps_its_files_and_georeferencing(kind, header, run_cli, rng):
    values = draw_matrices(int(kind[1]), rng)
    write_directory(kind, to_named_planes(values, kind[0]), header)
    Path(kind, "PauliRGB.bmp").write_bytes(b"of the speckled matrices")
    cli_result = run_cli(f"{BOXCAR} input={kind}/")
    result = cli_result.output_directory / "arrays" / kind
    assert cli_result.metrics.matrix.tolist() == [kind]
    assert {f.name for f in Path(kind).iterdir()} - {f.name for f in result.iterdir()} == {
        "PauliRGB.bmp"
    }
    assert (result / "config.txt").read_bytes() == CONFIG.encode()
    assert_planes_close(read_directory(result), compute_expected(values, kind[0]))
    assert not read_directory(result)[f"{kind[0]}11"][:3].any()
    if header:
        with rasterio.open(result / f"{kind[0]}12_imag.bin") as dataset:
            assert (dataset.transform, dataset.crs.to_epsg()) == (TRANSFORM, 32633)


def test_upper_case_header_gives_the_byte_order(rng):
    planes = to_named_planes(draw_matrices(2, rng))
    write_directory("C2", {name: planes[name].astype(">f4") for name in planes}, "{}.HDR")
    with open_directory(Path("C2")) as source:
        np.testing.assert_allclose(source.read(0, Window.from_shape(source.shape)), planes["C11"])


def test_c3_and_t3_inputs_give_the_same_pauli_image(run_cli, rng):
    values = draw_matrices(3, rng)
    write_directory("site/C3", to_named_planes(values))
    write_directory("site/T3", to_named_planes((PAULI @ values @ PAULI.T).astype("c8"), "T"))
    cli_result = run_cli(f"{BOXCAR} input=site")
    first, second = (
        np.asarray(
            Image.open(cli_result.output_directory / f"images/{kind}_pauli-estimate.png"), int
        )
        for kind in ("C3", "T3")
    )
    assert abs(first - second).max() <= 1


def test_resume_rejects_a_modified_element(run_cli, rng):
    write_directory("C2", to_named_planes(draw_matrices(2, rng)))
    assert [run_cli(f"{BOXCAR} input=C2", output="same").exit_code for _ in range(2)] == [0, 0]
    np.ones((HEIGHT, WIDTH), "f4").tofile("C2/C22.bin")
    assert run_cli(f"{BOXCAR} input=C2", output="same").exit_code == 2


def test_scattering_matrix_directory_gives_c4(run_cli, rng):
    fields = draw_channels(4, rng)
    write_directory("S2", dict(zip(("s11", "s12", "s21", "s22"), fields, strict=True)), header="")
    assert_planes_close(
        read_directory(run_cli(f"{BOXCAR} input=S2").output_directory / "arrays/S2"),
        compute_expected(fields),
    )


def test_geotiff_directory_keeps_its_layout(run_cli, rng):
    values = draw_matrices(2, rng)
    Path("C2").mkdir()
    for name, plane in to_named_planes(values).items():
        write_tiff(f"C2/{name}.tif", {"": plane})
    result = run_cli(f"{BOXCAR} input=C2").output_directory / "arrays/C2"
    assert_planes_close(
        {file.stem: read_bands(file)[""] for file in result.iterdir()}, compute_expected(values)
    )


def test_invalid_directories_are_rejected(run_cli, rng):
    write_directory("C3", to_named_planes(draw_matrices(3, rng)), header="")
    assert "pass its directory" in run_cli(f"{BOXCAR} input=C3/C11.bin").stderr
    Path("C3/C23_imag.bin").write_bytes(b"bad")
    assert "C23_imag.bin: has 3 bytes" in run_cli(f"{BOXCAR} input=C3").stderr
    Path("C3/C23_imag.bin").unlink()
    assert "lacks C23_imag" in run_cli(f"{BOXCAR} input=C3").stderr


def test_geotiff_keeps_band_order_transform_and_other_bands(run_cli, rng):
    values, angle = draw_matrices(2, rng), np.full((HEIGHT, WIDTH), 35, "f4")
    write_tiff(
        "scene.tif", bands := {"angle": angle, **dict(reversed(to_named_planes(values).items()))}
    )
    result = run_cli(f"{BOXCAR} input=scene.tif").output_directory / "arrays/scene.tif"
    assert_planes_close(read_bands(result), compute_expected(values) | {"angle": angle})
    with rasterio.open(result) as dataset:
        assert (dataset.descriptions, dataset.transform) == (tuple(bands), TRANSFORM)
    write_tiff("powers.tif", {"VV": angle, "VH": angle})
    assert "use task=sar" in run_cli(f"{BOXCAR} input=powers.tif").stderr


def write_dimap(name, bands, expression):
    files = infos = ""
    for index, (band, values) in enumerate(bands.items()):
        write_envi(Path(f"{name}.data/{band}.img"), values.astype(">f4"), f"{band}.hdr")
        number = f"<BAND_INDEX>{index}</BAND_INDEX>"
        files += f'<Data_File><DATA_FILE_PATH href="{name}.data/{band}.hdr"/>{number}</Data_File>'
        infos += (
            f"<Spectral_Band_Info>{number}<BAND_NAME>{band}</BAND_NAME><PHYSICAL_UNIT/>"
            "<NO_DATA_VALUE_USED>true</NO_DATA_VALUE_USED></Spectral_Band_Info>"
        )
    write_envi(Path(f"{name}.data/tie_point_grids/angle.img"), np.ones((2, 2), ">f4"), "angle.hdr")
    Path(f"{name}.dim").write_text(
        f"<Dimap_Document><Raster_Dimensions><NBANDS/></Raster_Dimensions><Data_Access>{files}"
        f'<Tie_Point_Grid_File><TIE_POINT_GRID_FILE_PATH href="{name}.data/tie_point_grids/'
        'angle.hdr"/><TIE_POINT_GRID_INDEX>0</TIE_POINT_GRID_INDEX></Tie_Point_Grid_File>'
        f"</Data_Access><Image_Interpretation>{infos}<Spectral_Band_Info><BAND_INDEX>9</BAND_INDEX>"
        f"<BAND_NAME>formula</BAND_NAME><EXPRESSION>{expression}</EXPRESSION></Spectral_Band_Info>"
        "</Image_Interpretation></Dimap_Document>"
    )


def read_band_names(document):
    return [name.text for name in ElementTree.parse(document).iter("BAND_NAME")]


def test_dimap_product_keeps_its_bands_and_grids(run_cli, rng):
    values, height = draw_matrices(2, rng), np.full((HEIGHT, WIDTH), 120, "f4")
    values[9, 9, 0, 1] = values[9, 9, 1, 0] = 0
    write_dimap("scene", {**to_named_planes(values), "elevation": height}, expression="C11 + C22")
    result = run_cli(f"{BOXCAR} input=scene.dim").output_directory / "arrays/scene.dim"
    assert read_band_names(result) == read_band_names("scene.dim")
    actual = read_bands(result)
    assert_planes_close(actual, compute_expected(values) | {"elevation": height})
    assert np.isnan(actual["C12_real"]).sum() == 3 * WIDTH
    assert (result.parent / "scene.data/tie_point_grids/angle.img").exists()


def test_resume_rewrites_a_dimap_result_with_a_missing_band(run_cli, rng):
    write_dimap("scene", to_named_planes(draw_matrices(2, rng)), expression="C11")
    band = (
        run_cli(f"{BOXCAR} input=scene.dim", output="same").output_directory
        / "arrays/scene.data/C22.img"
    )
    content = band.read_bytes()
    band.unlink()
    assert run_cli(f"{BOXCAR} input=scene.dim", output="same").exit_code == 0
    assert band.read_bytes() == content


def test_dimap_iq_bands_give_c2_with_the_co_polarised_channel_first(run_cli, rng):
    vv, vh = fields = draw_channels(2, rng)
    bands = {"i_IW1_VH": vh.real, "q_IW1_VH": vh.imag, "i_IW1_VV": vv.real, "q_IW1_VV": vv.imag}
    write_dimap("slc", bands, expression="i_IW1_VH * i_IW1_VH")
    result = run_cli(f"{BOXCAR} input=slc.dim").output_directory / "arrays/slc.dim"
    assert read_band_names(result) == list(compute_expected(fields))
    assert_planes_close(read_bands(result), compute_expected(fields))


def test_netcdf_acquisitions_are_despeckled_separately(run_cli, rng):
    acquisitions = [draw_matrices(2, rng), draw_matrices(2, rng)]
    with netCDF4.Dataset("cube.nc", "w") as root:
        for dim, length in {"time": 2, "lat": HEIGHT, "lon": WIDTH}.items():
            root.createDimension(dim, length)
            root.createVariable(dim, "f8", dim)[:] = np.arange(length) / 7
        for name in to_named_planes(acquisitions[0]):
            variable = root.createVariable(name, "f4", ("time", "lat", "lon"), fill_value=0)
            variable[:] = [to_named_planes(acquisition)[name] for acquisition in acquisitions]
    with netCDF4.Dataset(
        run_cli(f"{BOXCAR} input=cube.nc").output_directory / "arrays/cube.nc"
    ) as root:
        np.testing.assert_array_equal(root["lon"][:], np.arange(WIDTH) / 7)
        assert root["C12_imag"][:].mask.sum() == 2 * 3 * WIDTH
        for t, acquisition in enumerate(acquisitions):
            assert_planes_close(
                {name: root[name][t].filled(0) for name in to_named_planes(acquisition)},
                compute_expected(acquisition),
            )


@pytest.mark.parametrize("override", ["", "task.variables=[HH,HV,VV]"])
def test_nisar_channels_are_replaced_by_elements(override, run_cli, rng):
    fields, group = draw_channels(4, rng), "science/swaths/frequencyA"
    with h5py.File("rslc.h5", "w") as file:
        file[f"{group}/slantRange"] = np.arange(WIDTH)
        for name, values in zip(("HH", "HV", "VH", "VV"), fields, strict=True):
            file[f"{group}/{name}"] = values
    if override:
        fields = fields[[0, 1, 3]] * np.array([1, 2**0.5, 1])[:, None, None]
    with h5py.File(
        run_cli(f"{BOXCAR} input=rslc.h5 {override}").output_directory / "arrays/rslc.h5"
    ) as file:
        assert set(file[group]) == {"slantRange", *compute_expected(fields)}
        assert_planes_close(file[group], compute_expected(fields))


@pytest.mark.parametrize("names", [("HHHH", "HHHV", "HVHV"), ("VVVV", "VVVH", "VHVH")])
def test_nisar_complex_products_stay_complex(names, run_cli, rng):
    values = draw_matrices(2, rng)
    with h5py.File("gcov.h5", "w") as file:
        file.update(zip(names, to_complex_terms(values).values(), strict=True))
    expected = to_complex_terms(sr.despeckle_covariance(values, "boxcar")).values()
    with h5py.File(run_cli(f"{BOXCAR} input=gcov.h5").output_directory / "arrays/gcov.h5") as file:
        assert [file[name].dtype for name in names] == ["f4", "c8", "f4"]
        assert_planes_close(file, dict(zip(names, expected, strict=True)))


@pytest.mark.parametrize("name", ["c2.nc", "c2.zarr", "c2.tif", "C2"])
def test_complex_cross_term_stays_complex(name, run_cli, rng):
    values = draw_matrices(2, rng)
    terms = to_complex_terms(values)
    cube = xarray.Dataset({term: (("y", "x"), plane) for term, plane in terms.items()})
    if name == "c2.nc":
        cube.to_netcdf(name, engine="netcdf4", auto_complex=True)
    elif name == "c2.zarr":
        cube.to_zarr(name, zarr_format=2)
    elif name == "c2.tif":
        write_tiff(name, terms)
    else:
        Path(name).mkdir()
        for term, plane in terms.items():
            write_envi(Path(name, f"{term}.bin"), plane, f"{term}.hdr")
    result = run_cli(f"{BOXCAR} input={name}").output_directory / "arrays" / name
    if name == "C2":
        actual = {term: read_bands(result / f"{term}.bin")[term] for term in terms}
    else:
        actual = read_bands(result)
    assert actual.keys() == terms.keys()
    assert_planes_close(actual, to_complex_terms(sr.despeckle_covariance(values, "boxcar")))


def test_stored_lower_triangle_is_the_conjugate_of_the_upper(run_cli, rng):
    def add_lower_triangle(values):
        lower = values[..., 1, 0]
        parts = to_named_planes(values) | {"C21_real": lower.real, "C21_imag": lower.imag}
        return to_complex_terms(values) | {"C21": lower}, parts

    values = draw_matrices(2, rng)
    for name, bands, expected in zip(
        "ab",
        add_lower_triangle(values),
        add_lower_triangle(sr.despeckle_covariance(values, "boxcar")),
        strict=True,
    ):
        write_tiff(f"{name}.tif", bands)
        result = run_cli(f"{BOXCAR} input={name}.tif").output_directory / f"arrays/{name}.tif"
        assert_planes_close(read_bands(result), expected)


def test_elements_may_be_labels_of_a_dimension(run_cli, rng):
    values = draw_matrices(2, rng)
    bands = dict(sorted(to_named_planes(values).items()))
    stack = (("band", "y", "x"), list(bands.values()))
    xarray.Dataset({"data": stack}, {"band": list(bands)}).to_netcdf("c2.nc")
    with xarray.open_dataset(
        run_cli(f"{BOXCAR} input=c2.nc").output_directory / "arrays/c2.nc"
    ) as cube:
        assert_planes_close(cube["data"].to_dataset("band"), compute_expected(values))


def test_window_is_georeferenced_in_each_format(run_cli, rng):
    values, angle = draw_matrices(2, rng), rng.random((HEIGHT, WIDTH), "f4")
    crop = np.s_[2:14, 5:21]
    write_directory("in/C2", to_named_planes(values) | {"mask_valid_pixels": 1 + angle})
    write_tiff("in/raster.tif", to_named_planes(values) | {"angle": angle})
    with chdir("in"):
        write_dimap("snap", to_named_planes(values), expression="C11")
    np.save("in/array.npy", values)
    variables = {name: (("y", "x"), plane) for name, plane in to_named_planes(values).items()}
    xarray.Dataset(variables, {"x": np.arange(WIDTH)}).to_netcdf("in/cube.nc")
    cli_result, expected = (
        run_cli(f"{BOXCAR} input=in task.window=[5,2,16,12]"),
        compute_expected(values[crop]),
    )
    result = cli_result.output_directory / "arrays"
    assert_planes_close(to_named_planes(cli_result.load_array("array")), expected)
    assert_planes_close(read_bands(result / "raster.tif"), expected | {"angle": angle[crop]})
    assert_planes_close(read_bands(result / "snap.tif"), expected)
    assert_planes_close(read_directory(result / "C2", (12, 16)), expected)
    assert_planes_close(
        read_directory(result / "C2", (12, 16)), {"mask_valid_pixels": 1 + angle[crop]}
    )
    assert (result / "C2/config.txt").read_text().split()[:5] == ["Nrow", "12", ANY, "Ncol", "16"]
    with xarray.open_dataset(result / "cube.nc") as cube:
        assert_planes_close(cube, expected | {"x": np.arange(WIDTH)[5:21]})
    for file in ("raster.tif", "snap.tif", "C2/C12_imag.bin"):
        with rasterio.open(result / file) as dataset:
            assert dataset.transform == Affine(10, 0, 500050, 0, -10, 4099980)
    assert "exceeds the scene" in run_cli(f"{BOXCAR} input=in/C2 task.window=[9,0,16,12]").stderr


@pytest.mark.parametrize(
    "georeferencing",
    [
        "map info = {UTM, 3.5, 2.5, 500000, 4100000, 10, 10, 33, North, WGS-84, rotation=25}",
        "geo points = {1, 1, 50, 8,\n 24, 1, 50.1, 8.4,\n 1, 20, 49.7, 8.1}",
    ],
)
def test_window_translates_rotated_grids_and_geo_points(georeferencing, run_cli, rng):
    write_directory("C2", to_named_planes(draw_matrices(2, rng)))
    header = Path("C2/C11.bin.hdr")
    header.write_text(header.read_text().replace(MAP_INFO, f"{georeferencing}\n"))
    result = run_cli(f"{BOXCAR} input=C2 task.window=[5,2,16,12]").output_directory / "arrays"
    with rasterio.open("C2/C11.bin") as original, rasterio.open(result / "C2/C11.bin") as cropped:
        points = [[(p.col, p.row, p.x, p.y) for p in d.gcps[0]] for d in (original, cropped)]
        assert [(x - 5, y - 2, *rest) for x, y, *rest in points[0]] == points[1]
        assert points[1] or cropped.xy(1, 1) == pytest.approx(original.xy(3, 6), abs=1e-3)


def test_polsarpro_mask_marks_nodata(run_cli, rng):
    values, mask = draw_matrices(2, rng), np.ones((HEIGHT, WIDTH), "f4")
    mask[:, :6] = 0
    write_directory("C2", to_named_planes(values) | {"mask_valid_pixels": mask}, header="")
    actual = read_directory(run_cli(f"{BOXCAR} input=C2").output_directory / "arrays/C2")
    assert_planes_close(actual, compute_expected(values * mask[..., None, None]))


def test_unsupported_matrix_size_is_rejected(run_cli, rng):
    write_directory("T6", to_named_planes(draw_matrices(6, rng), "T"), header="")
    assert "contains 6 x 6 matrices" in run_cli(f"{BOXCAR} input=T6").stderr


def test_variables_select_channels_by_polarisation(run_cli, rng):
    fields = draw_channels(4, rng)
    write_directory("S2", dict(zip(("s11", "s12", "s21", "s22"), fields, strict=True)), header="")
    cli_result = run_cli(f"{BOXCAR} input=S2 task.variables=[VV,VH]")
    assert_planes_close(
        read_directory(cli_result.output_directory / "arrays/S2"), compute_expected(fields[[3, 2]])
    )
    assert (cli_result.output_directory / "arrays/S2/config.txt").read_text().split()[-1] == "pp2"


def test_empty_acquisition_stays_empty(run_cli, rng):
    values = draw_matrices(2, rng)
    variables = {
        n: (("time", "y", "x"), [p * np.nan, p]) for n, p in to_named_planes(values).items()
    }
    xarray.Dataset(variables).to_netcdf("cube.nc")
    cli_result = run_cli(f"{BOXCAR} input=cube.nc")
    with xarray.open_dataset(cli_result.output_directory / "arrays/cube.nc") as cube:
        assert cube.C11[0].isnull().all()
        assert_planes_close(cube.isel(time=1), compute_expected(values))
    assert (cli_result.output_directory / "images/cube_pauli-estimate.png").exists()


def test_array_directory_gives_one_result_per_file_with_its_axis_order(run_cli, rng):
    values = draw_matrices(3, rng)
    Path("in").mkdir()
    np.save("in/last.npy", np.where(values == 0, -9999, values))
    np.save("in/first.npy", values.transpose(2, 3, 0, 1))
    cli_result = run_cli(f"{BOXCAR} input=in task.nodata=-9999")
    np.testing.assert_array_equal(
        cli_result.load_array("first").transpose(2, 3, 0, 1)[3:], cli_result.load_array("last")[3:]
    )
    assert np.isnan(cli_result.load_array("last")[:3]).all()
