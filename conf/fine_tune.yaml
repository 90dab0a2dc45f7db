# With input=, these values replace those of train.yaml and of the network.
defaults:
  - train
  - _self_

start: default         # the bundled weights
teacher: null
steps: 400             # a few minutes on one CPU core
crop: 64               # in pixels
learning_rate: 3.0e-4  # constant for half the steps, then decayed to zero
checkpoint_every: 100  # the checkpoint with the lowest validation loss is kept

task:  # how the files are read; set these keys as in task.domain=db
  _target_: speckle_runner.settings.series.Series
  L: null          # number of looks of each date; default: estimated
  domain: null     # amplitude, intensity, db or log (log-compressed); default: detected, where possible
  scale: 1.0       # multiplies the stored values: 0.1 for dB x 10
  nodata: null     # a fill value that the file's metadata do not declare
  bands: null      # the bands to train on, numbered from 1, e.g. [1,2]; default: all
  variables: null  # the variables or named bands to train on, e.g. [VV,VH]; default: the backscatter
  band_axis: null  # the band axis of an array whose shape is ambiguous
  window: null     # the region to train on: [column,row,width,height]; default: all
  bbox: null       # or the region in map coordinates: [west,south,east,north]
  bbox_crs: null   # the CRS of bbox, e.g. EPSG:32633; default: longitude and latitude
  check_registration: true  # omit dates that are shifted; reject a series if most are shifted
