"""Grouping of the files of a series by channel."""

from datetime import datetime
from pathlib import Path

import pytest

from speckle_runner.io.series.discovery import find_series
from speckle_runner.io.series.times import assign_date_indices, parse_times, select_times

DAYS = ("20240102", "20240114", "20240126")


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        ("{day}{channel}", ["VH", "VV"]),
        ("S1_VV_VH_{day}_{channel}", ["VH", "VV"]),
        ("{day}_VV_VH/{channel}/sigma0", ["VH", "VV"]),
        ("{day}_{channel}{channel}", ["HH", "HV"]),
        ("{day}/{channel}", ["C11", "C22"]),
        ("{day}_{channel}", ["COPOL", "CROSSPOL"]),
    ],
)
def test_channels_are_detected_in_each_naming_scheme(name, channels):
    for day in DAYS:
        for channel in channels:
            path = Path("site", name.format(day=day, channel=channel) + ".tif")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    Path("site/20240102_VV_VH_ratio.tif").touch()
    file_counts = {series.name: len(series.files) for series in find_series("site")}
    assert file_counts == dict.fromkeys(channels, len(DAYS))


def test_frame_number_is_not_a_channel():
    for name in ("ch1_t10", "ch1_t11", "cv2_t22"):
        Path(f"{name}.png").touch()
    assert len(find_series(".")) == 1


def touch_files(names):
    for name in names:
        Path(name).touch()


@pytest.mark.parametrize(
    ("stem", "acquisitions", "others"),
    [
        (
            "S1A_IW_{}T161201_DVP_RTC30_G_gpuned_FD6A",
            {"VH": "_VH.tif", "VV": "_VV.tif"},
            ".png _rgb.png _rgb.tif _area.tif _dem.tif _inc_map.tif _ls_map.tif",
        ),
        (
            "S1A__IW___A_{}T170656",
            {"VV_gamma0-rtc": "_VV_gamma0-rtc.tif", "VV_sigma0-rtc": "_VV_sigma0-rtc.tif"},
            "_scatteringArea_VV.tif _gammaSigmaRatio_VV.tif _layoverShadowMask.tif _DEM.tif "
            "_localIncidenceAngle.tif _incidenceAngleFromEllipsoid.tif _VV_NESZ.tif",
        ),
        (
            "S1A__IW___A_{}T170656",
            {"VV": "_VV_grd_mli_gamma0-rtc_geo_db.tif"},
            "_inc_geo.tif _ls_map_geo.tif _dem_seg_geo.tif _pix_area_gamma0_geo.tif _u_geo.tif",
        ),
        (
            "N00E100_{}",
            {"HH": "_sl_HH_F02DAR.tif", "HV": "_sl_HV_F02DAR.tif"},
            "_date_F02DAR.tif _linci_F02DAR.tif _mask_F02DAR.tif",
        ),
        ("{}", {"series": ".tif"}, "_VV.png"),
    ],
)
def test_only_backscatter_of_a_product_is_an_acquisition(stem, acquisitions, others):
    suffixes = [*acquisitions.values(), *others.split()]
    touch_files(stem.format(day) + suffix for day in DAYS for suffix in suffixes)
    actual = {group.name: [f.name for f in group.files.values()] for group in find_series(".")}
    assert actual == {
        name: [stem.format(day) + suffix for day in DAYS] for name, suffix in acquisitions.items()
    }


def test_stray_file_does_not_displace_acquisitions():
    touch_files([*(f"{day}.tif" for day in DAYS), "mean_VV.npy"])
    assert {group.name: len(group.files) for group in find_series(".")} == {"series": 3, "VV": 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("T137-292324-IW2_20240102T015914Z_20240103T000000Z", "2024-01-02T01:59:14"),
        ("Sigma0_VV_slv1_17Jan2023", "2023-01-17T00:00:00"),
        ("17-JAN-2023 05:06:07.123", "2023-01-17T05:06:07"),
        ("2024-01-02 01:59:14.5+00:00", "2024-01-02T01:59:14"),
        ("s1_2024_01_02_vv", "2024-01-02T00:00:00"),
        ("frame_20241345", None),
        ("orbit120240102", None),
    ],
)
def test_first_time_is_parsed(text, expected):
    assert next(map(datetime.isoformat, parse_times(text)), None) == expected


def test_time_common_to_all_acquisitions_is_ignored():
    times = [datetime(2024, 1, day) for day in (14, 2)]
    assert select_times([{(4, 0): times[1], (4, 1): time} for time in times]) == times
    assert select_times([{(4, 0): times[0]}, {}]) is None


def test_video_frames_are_separate_dates():
    assert assign_date_indices([datetime(2024, 1, 2, 3, 4, s) for s in (0, 1, 1)]) == [0, 1, 1]
