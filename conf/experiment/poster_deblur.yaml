# @package _global_
# The poster's joint denoising and deblurring of 3 * Shepp-Logan + 1, from one look.
defaults:
  - override /task: deblur
  - override /solver: bcd

images: builtin:phantom
task: {L: 1, sigma: 3, peak: 4}
solver: {r: -1, beta: 1, vartheta: 0.1, keep_mean: false}
