import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import speckle_runner as sr

LOOKS = 4


def despeckle(f, solver):
    return sr.despeckle(f, solver, domain="intensity", looks=LOOKS)


def draw_edge_scene(row_weight=0, column_weight=1):
    rows, columns = np.mgrid[-24:24, -24:24]
    distance = row_weight * rows + column_weight * columns
    scene = np.where(distance < 0, 1.0, 30.0)
    return scene * np.random.default_rng(0).gamma(LOOKS, 1 / LOOKS, scene.shape), distance


def evaluate_definition(name, window):
    mean, f = window.mean(), window[2, 2]
    variation, speckle_variation = window.var(ddof=1) / mean**2, 1 / LOOKS
    if name == "frost":
        weights = np.exp(-2 * variation * np.hypot(*np.mgrid[-2:3, -2:3]))
        return np.average(window, weights=weights)
    if variation < speckle_variation:
        return mean
    if name == "kuan":
        return mean + (f - mean) * (1 - speckle_variation / variation) / (1 + speckle_variation)
    if variation >= 2 * speckle_variation:
        return f
    shape = (1 + speckle_variation) / (variation - speckle_variation)
    return np.roots([shape / mean, LOOKS + 1 - shape, -LOOKS * f]).max()


@pytest.mark.parametrize("solver", [sr.Kuan(5), sr.GammaMap(5), sr.Frost(5, damping=2)])
def test_filters_match_their_definitions(solver):
    f, _ = draw_edge_scene()
    windows = sliding_window_view(f, (5, 5))
    expected = [[evaluate_definition(solver.name, window) for window in row] for row in windows]
    np.testing.assert_allclose(despeckle(f, solver)[2:-2, 2:-2], expected, rtol=1e-4)


@pytest.mark.parametrize("normal", [(0, 1), (1, 0), (1, 1), (1, -1)])
def test_refined_lee_smooths_beside_an_edge(normal):
    f, distance = draw_edge_scene(*normal)
    beside_edge = (distance >= -3) & (distance <= -2)
    refined, plain = (abs(despeckle(f, name) - 1)[beside_edge] for name in ("refined_lee", "kuan"))
    assert np.median(refined) < 0.25 * np.median(plain)


@pytest.mark.parametrize("solver", ["kuan", "gamma_map", "frost", "refined_lee"])
def test_nodata_is_preserved_and_does_not_bias_its_neighbours(solver):
    f, _ = draw_edge_scene(0, 0)
    f[:, 10:30] = np.nan
    u = despeckle(f, solver)
    np.testing.assert_array_equal(np.isnan(u), np.isnan(f))
    assert u[:, [8, 9, 30, 31]].mean() == pytest.approx(30, rel=0.12)
