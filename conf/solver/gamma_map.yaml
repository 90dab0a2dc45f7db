# The Gamma-MAP filter, as a baseline.
defaults: [lee, _self_]
_target_: speckle_runner.settings.window_filters.GammaMap
