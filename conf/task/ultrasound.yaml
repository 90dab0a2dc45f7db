# @package _global_
# Despeckle ultrasound images: DICOM, NIfTI, MATLAB or any format of task=sar. Not a medical device.
defaults:
  - sar
  - _self_

task:
  _target_: speckle_runner.settings.medical.Ultrasound
