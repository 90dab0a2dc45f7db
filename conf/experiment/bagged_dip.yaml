# @package _global_
# The protocol of Table I of "Multilook coherent imaging" (Chen et al., arXiv 2505.23594).
defaults:
  - override /task: ormm

images: ${data_dir}/set11
crop: [32, 32, 128, 128]
task: {block: 128, complex: true}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task.rate: 0.125,0.25,0.5
      task.L: 1,2,4,8,16,32,64,128
