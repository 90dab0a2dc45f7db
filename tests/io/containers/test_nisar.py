import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import speckle_runner as sr
from speckle_runner.runner.plan import plan_job
from speckle_runner.settings.run import RunSettings
from tests.support.scenes import REFLECTIVITY, add_speckle, apply_lee, despeckle_file

GRIDS = "science/LSAR/GCOV/grids"
SWATHS = "science/LSAR/RSLC/swaths"
IDENTIFICATION = "science/LSAR/identification"


@pytest.fixture
def expected(rng):
    """Write a GCOV product of two grids, and return the result for each grid's HHHH."""
    results = {}
    with h5py.File("s.h5", "w") as file:
        file[f"{IDENTIFICATION}/listOfFrequencies"] = np.array([b"A", b"B"])
        for frequency, reflectivity in (("A", REFLECTIVITY), ("B", REFLECTIVITY[:, ::2])):
            image, mask = add_speckle(rng, reflectivity), np.full(reflectivity.shape, 2, "u1")
            mask[:4], mask[4:8] = 255, 0
            file.create_group(f"{GRIDS}/frequency{frequency}").update(
                HHHH=image,
                HVHV=add_speckle(rng, reflectivity / 5),
                mask=mask,
                listOfPolarizations=np.array([b"HH", b"HV"]),
                listOfCovarianceTerms=np.array([b"HHHH", b"HVHV"]),
            )
            results[frequency] = apply_lee(np.where(mask == 2, image, np.nan))
    return results


def test_each_frequency_grid_is_masked_and_despeckled(run_cli, expected):
    run = run_cli("task=sar solver=lee input=s.h5")
    for frequency, values in expected.items():
        with h5py.File(run.output_directory / f"arrays/s_frequency{frequency}.h5") as file:
            (group,) = file[GRIDS].values()
            np.testing.assert_allclose(group["HHHH"], values, rtol=1e-4)
            assert group["mask"][:9, 0].tolist() == [255] * 4 + [0] * 4 + [2]
            assert file[f"{IDENTIFICATION}/listOfFrequencies"][:].tolist() == [frequency.encode()]


@pytest.mark.usefixtures("expected")
def test_lists_name_only_the_layers_of_the_result():
    with h5py.File(despeckle_file("s.h5", variables=["frequencyB/HVHV"]).path) as file:
        group = file[f"{GRIDS}/frequencyB"]
        assert group["listOfPolarizations"][:].tolist() == [b"HV"]
        assert group["listOfCovarianceTerms"][:].tolist() == [b"HVHV"]


@pytest.mark.parametrize("has_scales", [False, True])
def test_window_moves_valid_samples_and_times(rng, has_scales):
    with h5py.File("s.h5", "w") as file:
        file[f"{SWATHS}/zeroDopplerTime"] = 100 + np.arange(64) / 4
        (group := file.create_group(f"{SWATHS}/frequencyA")).update(
            HH=rng.normal(size=(64, 96, 2)).astype("f4").view("c8")[..., 0],
            slantRange=np.arange(96.0),
            validSamplesSubSwath1=np.c_[range(64), [90] * 64].astype("u4"),
        )
        file.create_group(IDENTIFICATION).update(
            zeroDopplerStartTime=np.bytes_("2025-01-01T00:01:40.000000000"),
            zeroDopplerEndTime="2025-01-01T00:01:55.750",
            boundingPolygon="POLYGON ((0 0, 0 1, 1 1, 0 0))",
        )
        for axis, scale in enumerate((file[f"{SWATHS}/zeroDopplerTime"], group["slantRange"])):
            if has_scales:
                group["HH"].dims[axis].attach_scale(scale)
    with h5py.File(despeckle_file("s.h5", window=[32, 8, 48, 40]).path) as file:
        indices = file[f"{SWATHS}/frequencyA/validSamplesSubSwath1"][:].tolist()
        assert indices == [[max(0, row - 32), 48] for row in range(8, 48)]
        assert {name: item[()][14:] for name, item in file[IDENTIFICATION].items()} == {
            "zeroDopplerStartTime": b"01:42.000000000",
            "zeroDopplerEndTime": b"01:51.750000000",
        }


@pytest.mark.usefixtures("expected")
def test_series_is_formed_for_each_frequency_grid():
    Path("site").mkdir()
    for date in ("20250101", "20250113"):
        shutil.copy("s.h5", f"site/{date}.h5")
    items = plan_job(RunSettings(task=sr.Series(), solver=sr.Quegan(), input="site")).items
    assert [list(item.source.files) for item in items] == [
        [f"20250101_frequency{frequency}", f"20250113_frequency{frequency}"] for frequency in "AB"
    ]
