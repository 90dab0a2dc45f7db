# @package _global_
# The poster's one-dimensional example, at its three values of vartheta.
defaults:
  - override /task: signal
  - override /solver: bcd

task: {L: 10, peak: 4}
solver: {r: -1, beta: 1, keep_mean: false}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      solver.vartheta: 0.1,0.01,0.0001
