# @package _global_
# Despeckle a time series jointly: a directory or glob of acquisitions, or one file with all of them.
defaults:
  - sar
  - _self_
  - override /solver: temporal

task:
  _target_: speckle_runner.settings.series.Series
  dates: 12                 # number of acquisitions to simulate
  check_registration: true  # despeckle shifted acquisitions separately; reject if most are shifted
