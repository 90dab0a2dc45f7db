# Quegan's multitemporal filter, as a baseline.
defaults: [lee, _self_]

_target_: speckle_runner.settings.series.Quegan
