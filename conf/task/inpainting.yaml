# @package _global_
# Denoise and fill missing pixels, which NaN marks.
defaults:
  - shared/intensity@task
  - _self_
  - override /solver: learned

task:
  _target_: speckle_runner.settings.tasks.Inpainting
  keep: 0.7        # fraction of the pixels that a simulation observes
  mask: null       # an image or .npy file in which black marks a missing pixel
