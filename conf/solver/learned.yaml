# The trained despeckling network.
_target_: speckle_runner.settings.solvers.Learned
views: null     # self-ensemble size (flips and rotations), up to 8; default: 1 for radar, else 4
weights: null   # custom despeckler weights, from speckle-train
prior: learned  # learned, or a custom prior as module.name
