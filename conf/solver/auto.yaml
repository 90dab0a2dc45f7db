# vamp if it is applicable to A and fits the data, else em. The column `method` reports which.
_target_: speckle_runner.settings.solvers.Auto
prior: learned  # learned (the trained despeckler), tv (total variation) or a custom module.name
T: null         # iterations; default: 3 to 6 for vamp, up to 5 for em
views: 3        # self-ensemble size (flips and rotations) of the last iteration, up to 8
weights: null   # custom despeckler weights, from speckle-train
