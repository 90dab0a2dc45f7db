# @package _global_
# Holography, after PGD-MC (Chen, Maleki and Jalali, arXiv 2602.10344) and arXiv 2604.20154.
defaults:
  - override /task: holography

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task: pgd_mc/holo,pgd_mc/holo_ring,pgd_mc/holo_markov,pgd_mc/holo_narrow
