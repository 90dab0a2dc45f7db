"""DICOM input and output, checked with pydicom and its example files."""

import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import Dataset, examples, uid
from pydicom.data import get_testdata_file

from speckle_runner.io.medical.colour_map import ColourMap
from tests.support.speckle import draw_speckle

pytestmark = pytest.mark.usefixtures("disable_charts")
COMMAND = "task=ultrasound solver=lee input="
REGION = np.s_[8:56, 10:60]


def draw_levels(rng, shape=(64, 72)):
    return (120 + 18 * np.log(draw_speckle(rng, 1, shape))).clip(1, 254).astype("u1")


def make_region(spatial_format, rows, columns):
    region = Dataset()
    region.RegionSpatialFormat, region.RegionDataType = spatial_format, 1
    region.RegionLocationMinY0, region.RegionLocationMaxY1 = rows.start, rows.stop - 1
    region.RegionLocationMinX0, region.RegionLocationMaxX1 = columns.start, columns.stop - 1
    return region


def write_dicom(path, pixels, photometric="MONOCHROME2", regions=((1, *REGION),)):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.UltrasoundImageStorage, "US"
    dataset.SeriesInstanceUID, dataset.PixelSpacing = "1.2.3", [0.2, 0.3]
    dataset.PatientName, dataset.PatientID = "Secretname^Test", "SECRETID"
    dataset.SequenceOfUltrasoundRegions = [make_region(*region) for region in regions]
    dataset.set_pixel_data(pixels, photometric, 8)
    Path(path).parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def read_result(result, name="scan"):
    assert result.exit_code == 0, result.stderr
    return pydicom.dcmread(result.output_directory / "arrays" / f"{name}.dcm")


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
def test_only_tissue_regions_change_and_the_result_is_derived(run_cli, rng, caplog, photometric):
    levels = draw_levels(rng, (2, 64, 72))
    pixels = 255 - levels if photometric == "MONOCHROME1" else levels
    spectrum = np.s_[48:56, 10:60]
    original = write_dicom("scan.dcm", pixels, photometric, [(1, *REGION), (3, *spectrum)])
    with caplog.at_level(logging.DEBUG, "speckle_runner"):
        result = run_cli("task=sar solver=lee input=scan.dcm")
    actual, tissue_mask = read_result(result), np.zeros(pixels.shape, bool)
    tissue_mask[:, 8:48, 10:60] = True
    np.testing.assert_array_equal(actual.pixel_array[~tissue_mask], pixels[~tissue_mask])
    assert actual.pixel_array[tissue_mask].std() < 0.4 * pixels.std()
    assert actual.pixel_array[tissue_mask].mean() == pytest.approx(pixels.mean(), abs=3)
    assert (actual.ImageType[0], actual.PixelSpacing) == ("DERIVED", [0.2, 0.3])
    assert actual.SourceImageSequence[0].ReferencedSOPInstanceUID == original.SOPInstanceUID
    assert actual.SOPInstanceUID == actual.file_meta.MediaStorageSOPInstanceUID
    assert actual.SOPInstanceUID != original.SOPInstanceUID
    assert actual.SeriesInstanceUID != original.SeriesInstanceUID
    files = [file for file in result.output_directory.rglob("*.*") if file.suffix != ".dcm"]
    texts = [result.stdout, result.stderr, caplog.text, *(f.read_text("latin1") for f in files)]
    assert not any("secret" in text.lower() for text in texts)


def test_palette_example_keeps_its_indices_outside_the_region(run_cli):
    original = examples.palette_color
    result = run_cli(f"{COMMAND}{original.filename}")
    changed_mask = read_result(result, "examples_palette").pixel_array != original.pixel_array
    assert changed_mask[60:, 120:].sum() == changed_mask.sum() > 1000


def test_jpeg_cine_example_is_stored_without_further_loss(run_cli):
    original = examples.ybr_color
    actual = read_result(
        run_cli(f"{COMMAND}{original.filename} task.bands=[2]"), "examples_ybr_color"
    )
    changed_mask = (actual.pixel_array != original.pixel_array).any(-1)
    assert changed_mask[1, 31:, 84:].sum() == changed_mask.sum() > 1000
    assert actual.LossyImageCompression == "01"


@pytest.mark.parametrize("tint", [(1, 1, 1), (1, 0.8, 0.55)])
def test_doppler_colours_are_copied_and_a_tint_is_kept(run_cli, rng, tint):
    pixels = np.rint(draw_levels(rng)[..., None] * np.array(tint)).astype("u1")
    pixels[20:26, 20:30] = (20, 40, 250)
    write_dicom("scan.dcm", pixels, "RGB", regions=())
    actual = read_result(run_cli(f"{COMMAND}scan.dcm")).pixel_array
    np.testing.assert_array_equal(actual[20:26, 20:30], pixels[20:26, 20:30])
    np.testing.assert_allclose(actual[32:].mean((0, 1)), pixels[32:].mean((0, 1)), atol=3)
    assert actual[32:, :, 0].std() < 0.4 * pixels[32:, :, 0].std()


def test_black_frame_has_a_grey_colour_map():
    assert ColourMap.from_pixels(np.zeros((9, 3), "u1")).to_levels(np.full((1, 3), 99)) == 99


def test_tint_is_fitted_over_the_full_range_of_levels():
    pixels = (np.arange(256)[:, None] * [1.2, 1, 0.8]).clip(0, 255).astype("u1")
    pixels[-1] = 255
    pixels = np.repeat(pixels, 2, 0)
    assert not np.isnan(ColourMap.from_pixels(pixels).to_levels(pixels[::50])).any()


@pytest.mark.parametrize(
    ("task", "annotation"), [("ultrasound", None), ("ultrasound", "NO"), ("series", "YES")]
)
def test_previews_require_pixels_without_patient_text(run_cli, rng, task, annotation):
    dataset = write_dicom("scan.dcm", draw_levels(rng, (2, 64, 72)))
    if annotation:
        dataset.BurnedInAnnotation = annotation
        dataset.save_as("scan.dcm", enforce_file_format=True)
    solver = "quegan" if task == "series" else "lee"
    result = run_cli(f"task={task} solver={solver} input=scan.dcm")
    page = (result.output_directory / "report.html").read_text()
    has_images = any(result.output_directory.rglob("*.png"))
    assert has_images == ("data:image/png" in page) == (annotation == "NO")
    assert ("BurnedInAnnotation" in page) == (annotation != "NO")


def test_file_named_by_its_uid_keeps_its_name(run_cli, rng):
    write_dicom("1.2.840.77", draw_levels(rng))
    assert read_result(run_cli(f"{COMMAND}1.2.840.77"), "1.2.840.77").ImageType[0] == "DERIVED"


def test_files_without_a_suffix_form_one_derived_series(run_cli, rng):
    for name in ("IM1", "US.1.2"):
        write_dicom(f"study/{name}", draw_levels(rng))
    result = run_cli("task=series solver=quegan input=study")
    first, second = (read_result(result, name) for name in ("IM1", "US.1.2"))
    assert first.SeriesInstanceUID == second.SeriesInstanceUID != "1.2.3"
    assert first.SOPInstanceUID != second.SOPInstanceUID


@pytest.mark.parametrize(
    ("name", "cause"),
    [("JPEGLSNearLossless_08.dcm", "JPEG-LS Lossy"), ("rtplan.dcm", "without integer pixel data")],
)
def test_undecodable_file_names_the_cause(run_cli, name, cause):
    shutil.copy(get_testdata_file(name, download=False), "scan.dcm")
    result = run_cli(f"{COMMAND}scan.dcm")
    assert result.exit_code
    assert cause in " ".join(result.stderr.split())


def test_missing_library_names_the_extra(run_cli, rng, monkeypatch):
    write_dicom("scan.dcm", draw_levels(rng))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert "speckle-runner[medical]" in run_cli(f"{COMMAND}scan.dcm").stderr
