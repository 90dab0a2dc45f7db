# @package task
# 32 looks through an aperture of half the diameter.
defaults:
  - /task/holography@_here_
  - _self_

L: 32
aperture: 0.5
sigma_z: 0.1
