"""The input formats and the output files of `task=insar`."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import rasterio
from PIL import Image

import speckle_runner as sr
from tests.support.interferometry import compute_phase_rmse, draw_images, make_ramp

COMMAND = "task=insar solver=boxcar"
TRANSFORM = rasterio.Affine(5, 0, 5e5, 0, -10, 4e6)
PHASE = make_ramp(40, 48)[:40]
RAW_VRT = """<VRTDataset rasterXSize="48" rasterYSize="40">
<VRTRasterBand dataType="CFloat32" band="1" subClass="VRTRawRasterBand">
<SourceFilename relativeToVRT="1">{}</SourceFilename><ByteOrder>LSB</ByteOrder>
<ImageOffset>0</ImageOffset><PixelOffset>8</PixelOffset><LineOffset>384</LineOffset>
</VRTRasterBand></VRTDataset>"""


@pytest.fixture
def pair(rng):
    Path("in").mkdir()
    return draw_images(PHASE, 0.8, rng)


def write_raster(path, bands, names=None, transform=TRANSFORM, **profile):
    bands = np.reshape(bands, (-1, *np.shape(bands)[-2:]))
    profile |= {"crs": "EPSG:32611", "transform": transform, "dtype": bands.dtype}
    with rasterio.open(path, "w", "GTiff", *bands.shape[::-1], **profile) as dataset:
        dataset.write(bands)
        dataset.descriptions = names or len(bands) * [""]


def write_geotiffs(pair):
    for date, image in zip(("20230105", "20230117"), pair, strict=True):
        write_raster(f"in/{date}.tif", image)
    write_raster("in/dem.tif", abs(pair[0]))


def write_two_platforms(pair):
    """The alphabetical order of the names is the reverse of their time order."""
    for name, image in zip(("S1B_20201230", "S1A_20210105"), pair, strict=True):
        write_raster(f"in/{name}.tif", image)


def write_day_first_dates(pair):
    for date, image in zip(("24Dec2022", "05Jan2023"), pair, strict=True):
        write_raster(f"in/i_VV_{date}.tif", image.real)
        write_raster(f"in/q_VV_{date}.tif", image.imag)


def write_isce(pair):
    for date, image in zip(("20230105", "20230117"), pair, strict=True):
        Path("in", date).mkdir()
        image.tofile(f"in/{date}/{date}.slc")
        Path(f"in/{date}/{date}.slc.vrt").write_text(RAW_VRT.format(f"{date}.slc"))


def write_snap_bands(pair):
    bands = {}
    for polarisation, images in (("VH", pair[::-1]), ("VV", pair)):
        for date, image in zip(("mst_17Jan2023", "slv1_05Jan2023"), images, strict=True):
            bands[f"i_IW1_{polarisation}_{date}"] = image.real
            bands[f"q_IW1_{polarisation}_{date}"] = image.imag
    write_raster("in/stack.tif", list(bands.values()), list(bands), nodata=0)


def write_snap_files(pair):
    for date, image in zip(("mst_17Jan2023", "slv1_05Jan2023"), pair, strict=True):
        write_raster(f"in/i_VV_{date}.tif", image.real)
        write_raster(f"in/q_VV_{date}.tif", image.imag)
    write_raster("in/h2ph_VV.tif", image.real)
    with rasterio.open("in/h2ph_VV.tif", "r+") as dataset:
        dataset.units = ["real"]


def write_hdf5(pair, group_name, layer, coordinate_names):
    for date, image in zip(("20230105", "20230117"), pair, strict=True):
        with h5py.File(f"in/product_{date}.h5", "w") as file:
            group = file.create_group(group_name)
            group[layer], group["azimuth_carrier_phase"] = image, image.real
            group["projection"] = 32611
            group["projection"].attrs["spatial_ref"] = rasterio.CRS.from_epsg(32611).to_wkt()
            centres = 4e6 - 5 - 10 * np.arange(40), 5e5 + 2.5 + 5 * np.arange(48)
            for axis, name in enumerate(coordinate_names):
                group[name] = centres[axis]
                group[name].make_scale()
                group[layer].dims[axis].attach_scale(group[name])
            group[layer].attrs["grid_mapping"] = "projection"


def write_opera(pair):
    write_hdf5(pair, "data", "VV", ("y_coordinates", "x_coordinates"))


def write_nisar(pair):
    write_hdf5(pair, "science/LSAR/GSLC/grids/frequencyA", "HH", ("yCoordinates", "xCoordinates"))


def write_interferogram(pair):
    write_raster("in/pair_ifg.tif", pair[0] * pair[1].conj())
    write_raster("in/pair_amp.tif", abs(pair))


def write_normalised_interferogram(pair):
    write_raster("in/pair_ifg.tif", np.sign(pair[0] * pair[1].conj()))
    write_raster("in/first_amp.tif", abs(pair[0]))
    write_raster("in/second_intensity.tif", abs(pair[1]) ** 2)


@pytest.mark.parametrize(
    "write_input",
    [
        *(write_geotiffs, write_isce, write_snap_bands, write_snap_files, write_opera),
        *(write_nisar, write_interferogram, write_normalised_interferogram),
        *(write_two_platforms, write_day_first_dates),
    ],
)
def test_every_format_gives_the_result_of_the_array(write_input, pair, run_cli):
    write_input(pair)
    result = run_cli(f"{COMMAND} input=in")
    assert result.exit_code == 0, result.stderr
    (path,) = (result.output_directory / "arrays").iterdir()
    with rasterio.open(path) as dataset:
        expected = sr.filter_interferogram(pair, "boxcar")
        np.testing.assert_allclose(dataset.read(1), expected, atol=1e-4)
        if write_input is not write_isce:
            assert (dataset.crs, dataset.transform) == ("EPSG:32611", TRANSFORM)


def test_pair_has_its_rasters_and_the_files_of_snaphu(pair, run_cli):
    pair[1, :, 40:] = np.nan
    write_raster("pair.tif", pair)
    result = run_cli(f"{COMMAND} input=pair.tif task.window=[8,2,40,30]")
    rasters = {}
    for name in ("arrays", "coherence", "amplitude"):
        with rasterio.open(result.output_directory / name / "pair.tif") as dataset:
            rasters[name] = dataset.read(1)
            assert (dataset.nodata, dataset.xy(0, 0)) == (0, (500042.5, 3999975))
        np.testing.assert_array_equal(rasters[name].any(0), np.arange(40) < 32)
    np.testing.assert_allclose(rasters["coherence"], abs(rasters["arrays"]), atol=1e-6)
    stem = result.output_directory / "snaphu/pair"
    np.testing.assert_allclose(np.fromfile(f"{stem}.int", "c8"), rasters["arrays"].ravel())
    np.testing.assert_array_equal(np.fromfile(f"{stem}.cor", "f4"), rasters["coherence"].ravel())
    assert "LINELENGTH 40\n" in Path(f"{stem}.conf").read_text()
    assert result.metrics.residues[0] < result.metrics.residues_before[0] / 5
    with Image.open(result.output_directory / "images/pair_phase-estimate.png") as preview:
        assert (preview.mode, preview.size) == ("RGB", (40, 30))


def test_multilooked_interferogram_keeps_its_coherence(run_cli, rng):
    looks = np.array([draw_images(PHASE, 0.5, rng) for _ in range(8)])
    Path("in").mkdir()
    write_raster("in/ifg.tif", (looks[:, 0] * looks[:, 1].conj()).mean(0))
    write_raster("in/amp.tif", np.sqrt((abs(looks) ** 2).mean(0)))
    result = run_cli("task=insar input=in")
    with rasterio.open(result.output_directory / "arrays/interferogram.tif") as dataset:
        estimate = dataset.read(1)
    assert abs(estimate).mean() == pytest.approx(0.5, abs=0.04)
    assert compute_phase_rmse(estimate, PHASE) < 0.1


def test_each_array_of_a_directory_is_an_input(pair, run_cli, rng):
    np.save("in/a.npy", pair)
    np.save("in/b.npy", draw_images(PHASE, 0.8, rng, 3))
    result = run_cli(f"{COMMAND} input=in")
    assert [result.load_array(name).shape for name in "ab"] == [(40, 48), (3, 40, 48)]
    assert np.load(result.output_directory / "temporal_coherence/b.npy").shape == (40, 48)


@pytest.mark.parametrize("columns", [0.5, 3])
def test_unequal_grids_are_rejected(columns, pair, run_cli):
    write_raster("in/a.tif", pair[0])
    write_raster("in/b.tif", pair[1], transform=TRANSFORM @ rasterio.Affine.translation(columns, 0))
    assert "b is not on the grid of a" in run_cli(f"{COMMAND} input=in").stderr


def test_unpaired_real_part_is_rejected(pair, run_cli):
    np.save("real.npy", pair.real)
    assert "real is real-valued" in run_cli(f"{COMMAND} input=real.npy").stderr


def test_simulation_is_scored(run_cli, image_path):
    metrics = run_cli(f"-m task=insar solver=fringe,boxcar images={image_path}").metrics
    assert metrics.phase_rmse[0] < metrics.phase_rmse[1] / 1.5
    assert metrics.coherence_rmse[0] < metrics.coherence_rmse[1]


def test_manual_example_runs():
    page, namespace = (Path(__file__).parents[2] / "docs/insar.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    assert namespace["phase"].shape == (64, 64)
