# @package _global_
# Despeckle a radar scene, f = u * speckle. The ground truth is the amplitude.
defaults:
  - override /solver: learned

task:
  _target_: speckle_runner.settings.tasks.Sar
  L: null          # number of looks; default: 1 in a simulation, estimated from measured data
  domain: null     # amplitude, intensity, db or log (log-compressed); default: detected, where possible
  scale: 1.0       # multiplies the stored values: 0.1 for dB x 10
  nodata: null     # a fill value that the file's metadata do not declare
  bands: null      # the bands to process, numbered from 1, e.g. [1,2]; default: all
  variables: null  # the variables or named bands to process, e.g. [VV,VH]; default: the backscatter
  band_axis: null  # the band axis of an array whose shape is ambiguous
  volume: false    # the bands or pages are slices of one volume: use the neighbouring slices
  window: null     # the region to process: [column,row,width,height]; default: all
  bbox: null       # or the region in map coordinates: [west,south,east,north]
  bbox_crs: null   # the CRS of bbox, e.g. EPSG:32633; default: longitude and latitude
  bandwidth: null  # simulate correlated speckle that occupies this fraction of the spectrum
  regions: null    # a mask file for CNR and ENL: 0 unused, 1 background, higher labels targets
  calibration: sigma0         # for a Sentinel-1 product: sigma0, gamma0, beta0 or none
  remove_thermal_noise: true  # for a Sentinel-1 product: remove the noise that its tables state
  swaths: null                # for a Sentinel-1 SLC product: the swaths, e.g. [IW1,IW2]; default: all
  output_domain: null         # amplitude, intensity or db; default: the input's
  output_dtype: float32       # float32, or int16 for hundredths of a dB
  output_crs: null            # warp the result to this CRS, e.g. EPSG:32633, or utm; no terrain correction
  output_pixel_size: null     # warp the result to this pixel size, in the unit of its CRS
