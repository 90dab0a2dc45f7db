# @package _global_
# The poster's joint denoising and inpainting.
defaults:
  - override /task: inpainting
  - override /solver: bcd

images: builtin:shapes
task: {L: 10, keep: 0.7, peak: 4}
solver: {r: 1, beta: 1.51, vartheta: 0.5, keep_mean: false}
