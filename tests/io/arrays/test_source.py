import numpy as np
import pytest

import speckle_runner as sr
from tests.support.scenes import add_speckle, apply_lee, despeckle_file


@pytest.mark.parametrize(("shape", "axis"), [((34, 40, 36), 0), ((3, 40, 20), 0), ((40, 2, 48), 1)])
def test_ambiguous_shape_requires_band_axis(rng, shape, axis):
    stack = add_speckle(rng, np.ones(shape))
    np.save("s.npy", stack)
    with pytest.raises(sr.InputError, match=r"task\.band_axis"):
        despeckle_file("s.npy", domain="intensity")
    estimate = np.load(despeckle_file("s.npy", domain="intensity", band_axis=axis).path)
    np.testing.assert_allclose(estimate.take(-1, axis), apply_lee(stack.take(-1, axis)), rtol=1e-5)
    if max(shape) < 48 and min(shape) < 30:
        np.testing.assert_array_equal(
            sr.despeckle(stack, "lee", domain="intensity", band_axis=axis), estimate
        )
