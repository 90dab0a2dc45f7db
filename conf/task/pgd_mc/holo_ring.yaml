# @package task
# Four looks through an annular aperture.
defaults:
  - /task/holography@_here_
  - _self_

inner: 0.344
sigma_z: 0.1
