# @package task
# Four correlated looks.
defaults:
  - /task/holography@_here_
  - _self_

alpha: 0.8
sigma_z: 0.1
