# @package task
# One look through the widest circular aperture.
defaults:
  - /task/holography@_here_
  - _self_

L: 1
sigma_z: 0.2
