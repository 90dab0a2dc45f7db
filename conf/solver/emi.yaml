# Phase linking of a stack by EMI in a square window, as a baseline.
_target_: speckle_runner.settings.insar.Emi
window: 9   # side length of the window, in pixels
