# @package _global_
# The poster's log model on a real single-look scene, which speckle-data downloads.
defaults:
  - override /task: sar
  - override /solver: bcd_log

input: ${data_dir}/sar/s1_slc_cint16.tif
task: {L: 1}
solver: {keep_mean: false}
