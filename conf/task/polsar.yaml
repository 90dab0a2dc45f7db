# @package _global_
# Despeckle polarimetric covariance matrices. The ground truth is the square root of the span.
defaults:
  - override /solver: wishart

task:
  _target_: speckle_runner.settings.polsar.Polsar
  L: null          # number of looks; default: 1 in a simulation, estimated from measured data
  matrix: C3       # matrix type to simulate: C2, C3, T3 or C4
  nodata: null     # a fill value that the file's metadata do not declare
  variables: null  # the elements or channels to read, e.g. [HH,HV]; default: all
  window: null     # the region to process: [column,row,width,height]; default: all
  bbox: null       # or the region in map coordinates: [west,south,east,north]
  bbox_crs: null   # the CRS of bbox, e.g. EPSG:32633; default: longitude and latitude
