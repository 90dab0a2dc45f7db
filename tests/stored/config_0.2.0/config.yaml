output: results/lee
data_dir: data
seed: 0
device: auto
task:
  _target_: speckle_runner.settings.tasks.Sar
  L: null
  domain: null
  scale: 1.0
  nodata: null
  bands: null
  window: null
  bandwidth: null
  variables: null
  band_axis: null
solver:
  _target_: speckle_runner.settings.solvers.Lee
  window: 7
images: null
input: null
reference: null
crop:
- 64
- 32
- 64
- 64
save_measurements: false
save_iterates: []
uncertainty: false
