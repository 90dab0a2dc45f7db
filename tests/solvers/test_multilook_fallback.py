"""The fallback of `em` to simpler estimates, and the status `poor_fit`."""

import numpy as np
import pytest
import torch

import speckle_runner as sr
from speckle_runner.models.multilook.validation.misfit import compute_goodness_of_fit
from speckle_runner.solvers.multilook.fallback import apply_fallback
from speckle_runner.solvers.multilook.plug_and_play import Candidate, PlugAndPlay
from speckle_runner.tasks.multilook.measurement_file import build_problem


def build_darkened_candidate(aperture, gain):
    """Return the driver for a uniform hologram, and an estimate whose first rows have `gain`."""
    task = sr.Holography(L=8, aperture=aperture)
    problem = build_problem(sr.simulate(np.full((48, 48), 0.5), task))
    v = torch.ones(48, 48)
    v[:24] = gain
    fit = compute_goodness_of_fit(problem, v.view(1, -1))
    return PlugAndPlay(problem, sr.Auto(views=1)), Candidate("em", fit, None)


@pytest.mark.parametrize("aperture", [0.9, 2.0])
def test_estimate_that_fits_is_kept(aperture):
    driver, candidate = build_darkened_candidate(aperture, 1.0)
    assert apply_fallback(driver, None, candidate) is candidate


@pytest.mark.parametrize("aperture", [0.9, 2.0])
def test_erased_signal_is_restored(aperture):
    driver, candidate = build_darkened_candidate(aperture, 0.2)
    fit = apply_fallback(driver, None, candidate).fit
    assert fit.misfit < 0.25 < candidate.fit.misfit
    assert float(fit.v.view(48, 48)[:20].mean()) == pytest.approx(1, abs=0.1)


def test_remaining_misfit_fails_the_fit_test():
    driver, candidate = build_darkened_candidate(0.9, 0.42)
    assert driver.build_final_step("em", candidate.fit).fit_test.is_failed
