# Lee's refined filter, with edge-aligned windows, as a baseline.
_target_: speckle_runner.settings.window_filters.RefinedLee
