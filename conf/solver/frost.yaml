# Frost's filter, as a baseline.
defaults: [lee, _self_]
_target_: speckle_runner.settings.window_filters.Frost
damping: 0.1   # larger values smooth less
