"""CNR, generalised CNR and ENL over `task.regions`."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import speckle_runner as sr

COMMAND = "task=sar solver=lee task.domain=intensity task.L=1 input=scene.npy"


@pytest.fixture
def labels():
    return np.tile(np.repeat(np.uint8([1, 1, 2, 0, 3]), 40), (120, 1))


@pytest.fixture
def scene(labels, rng):
    f = np.array([1, 1, 4, 1])[labels] * rng.exponential(size=labels.shape)
    f[:5] = np.nan
    np.save("scene.npy", f)
    return f


def compute_cnr(image, labels, label):
    target, background = image[labels == label], image[labels == 1]
    contrast = abs(np.nanmean(target) - np.nanmean(background))
    return contrast / np.sqrt(np.nanvar(target) + np.nanvar(background))


@pytest.mark.parametrize("power", [1, 0.5])
def test_tiled_metrics_match_definitions(scene, labels, set_tile_size, power):
    set_tile_size(64)
    domain = "intensity" if power == 1 else "amplitude"
    result = sr.despeckle(scene**power, "lee", domain=domain, looks=1, regions=labels)
    row, expected = result.table.iloc[0], [compute_cnr(result.estimate, labels, k) for k in (2, 3)]
    assert [row.cnr_2, row.cnr_3, row.cnr] == pytest.approx([*expected, np.mean(expected)], 1e-3)
    before = np.mean([compute_cnr(scene**power, labels, label) for label in (2, 3)])
    assert row.cnr_before == pytest.approx(before, 1e-3)
    background = result.estimate[labels == 1] ** (1 / power)
    expected_enl = np.nanmean(background) ** 2 / np.nanvar(background)
    assert row.background_enl == pytest.approx(expected_enl, 1e-3)
    assert row.background_enl_before == pytest.approx(1, abs=0.06)
    assert row.gcnr_2 > 0.8
    assert row.gcnr_3 < 0.2


def test_generalized_cnr_matches_exponential_distributions(scene, labels):
    labels[labels == 3] = 0
    table = sr.despeckle(scene, "lee", domain="intensity", regions=labels).table
    # The densities with means 1 and 4 intersect at 4/3 · log 4.
    assert table.gcnr_before[0] == pytest.approx(4 ** (-1 / 3) - 4 ** (-4 / 3), abs=0.02)


@pytest.mark.usefixtures("disable_charts")
def test_regions_of_a_volume_span_its_slices(run_cli, rng):
    labels = np.zeros((40, 36, 4), np.uint8)
    labels[:20, :, :2], labels[10:, 8:, 2], labels[:9, :, 3] = 1, 2, 2
    volume = np.array([1, 1, 4])[labels] * rng.exponential(size=labels.shape)
    options = {"domain": "intensity", "looks": 1, "volume": True}
    result = sr.despeckle(volume, "lee", regions=labels, **options)
    assert result.table.cnr[0] == pytest.approx(compute_cnr(result.estimate, labels, 2), 1e-3)
    np.save("scene.npy", volume)
    tifffile.imwrite("regions.tif", np.moveaxis(labels, 2, 0), photometric="minisblack")
    selection = "task.bands=[2,3] task.window=[4,2,32,36]"
    result = run_cli(f"{COMMAND} task.volume=true task.regions=regions.tif {selection}")
    expected = compute_cnr(result.load_array("scene"), labels[2:38, 4:, 1:3], 2)
    assert result.metrics.cnr[0] == pytest.approx(expected, 1e-3)
    with pytest.raises(sr.ParameterError, match=r"shape \(3, 40, 36\)"):
        sr.despeckle(volume, "lee", regions=np.ones((3, 40, 36)), **options)


def test_series_has_metrics_for_each_date(labels, rng):
    levels = np.array([[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 9, 9]])[:, labels]
    dates = levels * rng.gamma(4, 1 / 4, levels.shape)
    table = sr.despeckle_series(dates, "quegan", domain="intensity", looks=4, regions=labels).table
    assert (table.cnr > 1).tolist() == [False, False, True]


@pytest.mark.usefixtures("scene", "disable_charts")
def test_sweep_is_ranked_by_cnr_in_window(run_cli, labels):
    mask = Image.fromarray(labels)
    mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0, 0, 0, 255])
    mask.save("regions.png")
    overrides = "task.regions=regions.png task.window=[0,8,120,100] solver.window=3,7"
    result = run_cli(f"-m {COMMAND} {overrides}")
    assert result.metrics.cnr[1] > result.metrics.cnr[0]
    assert f"{result.metrics.cnr[1]:.2f} (best)" in result.stdout


@pytest.mark.usefixtures("disable_charts")
def test_hologram_has_metrics_of_its_amplitude(run_cli, labels, rng):
    labels = labels[:32, 64:96]
    np.savez("looks.npz", y=labels * rng.standard_normal((2, 32, 32, 2)).view(complex)[..., 0])
    np.save("regions.npy", labels)
    result = run_cli("task=holography solver=rms input=looks.npz task.regions=regions.npy")
    expected = compute_cnr(result.load_array("looks"), labels, 2)
    assert result.metrics.cnr[0] == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda labels: labels[1:], r"shape \(119, 200\)"),
        (lambda labels: labels / 2, "value 0.5"),
        (lambda labels: 255 * (labels > 0), "label 1 for the background"),
    ],
)
def test_invalid_mask_is_rejected(scene, labels, corrupt, message):
    with pytest.raises(sr.ParameterError, match=message):
        sr.despeckle(scene, "lee", domain="intensity", regions=corrupt(labels))
