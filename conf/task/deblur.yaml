# @package _global_
# Denoise and deblur, f = (k * u) * speckle, with mirrored borders.
defaults:
  - shared/intensity@task
  - _self_
  - override /solver: learned

task:
  _target_: speckle_runner.settings.tasks.Deblur
  sigma: 2.0       # standard deviation of a Gaussian blur, in pixels
  kernel: null     # a point spread function instead of sigma; an image is normalised, a .npy file is not
