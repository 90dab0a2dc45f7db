# @package _global_
# Denoise a one-dimensional signal.
defaults:
  - shared/intensity@task
  - _self_
  - override /solver: bcd_log

task:
  _target_: speckle_runner.settings.tasks.Signal
  column: null     # the CSV column to read: its name, or its number from 1
  separator: null  # comma, semicolon, tab, bar or space; default: detected
  decimal: null    # point or comma; required only if a value such as 1,234 is ambiguous
