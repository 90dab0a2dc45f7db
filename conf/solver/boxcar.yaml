# The mean of covariance matrices or interferograms in a window, as a baseline.
_target_: speckle_runner.settings.polsar.Boxcar
window: 5   # side length of the window, in pixels
