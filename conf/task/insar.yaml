# @package _global_
# Estimate the interferometric phase and coherence of co-registered complex images.
defaults:
  - override /solver: fringe

task:
  _target_: speckle_runner.settings.insar.Insar
  dates: 2         # number of images to simulate
  nodata: null     # a fill value that the files' metadata do not declare
  variables: null  # the variables to read from NetCDF, HDF5 or Zarr, e.g. [frequencyA/HH]
  window: null     # the region to process: [column,row,width,height]; default: all
  bbox: null       # or the region in map coordinates: [west,south,east,north]
  bbox_crs: null   # the CRS of bbox, e.g. EPSG:32633; default: longitude and latitude
