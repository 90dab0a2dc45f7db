# @package _global_
# Despeckle OCT scans: TIFF stacks, DICOM, NIfTI, MATLAB or any format of task=sar.
defaults:
  - sar
  - _self_

task:
  _target_: speckle_runner.settings.medical.Oct
