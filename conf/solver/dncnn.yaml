# The paper's DnCNN baseline, for the task settings that it has weights for.
_target_: speckle_runner.settings.baselines.DnCnn
weights: null   # custom weights, from speckle-train
