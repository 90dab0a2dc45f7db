# For a series: despeckle the temporal mean, then each acquisition's ratio to it.
defaults: [learned, _self_]

_target_: speckle_runner.settings.series.Temporal
