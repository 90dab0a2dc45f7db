defaults:
  - _self_
  - task: null
  - network: despeckler

images: null           # custom ground-truth images; default: the data sets that speckle-data downloads
input: null            # or speckled data without a ground truth: complex images, or co-registered dates
validation: null       # validation data; default: the last tenth of images, at most 20, or a fifth of input
start: null            # initial weights file, or `default` for the bundled one
teacher: null          # despeckler to distil: a weights file, or `default` for the bundled one
output: null           # output directory; default: a new one under results/. An existing one is resumed
checkpoint_every: 500  # steps between validations and checkpoints
bfloat16: true         # mixed precision, if the hardware supports it; false: float32 throughout
data_dir: ${oc.env:SPECKLE_DATA}  # benchmark data; default: $SPECKLE_DATA, else the user's cache directory
seed: 0                # random seed of the initial weights and of the training examples
device: auto           # auto (CUDA if available), cpu, cuda or cuda:N
