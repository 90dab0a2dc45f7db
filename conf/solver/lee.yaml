# The Lee filter, as a baseline.
_target_: speckle_runner.settings.solvers.Lee
window: 7   # side length of the window, in pixels
