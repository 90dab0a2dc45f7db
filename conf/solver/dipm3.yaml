# Projected gradient descent on a deep image prior, with memory. No training.
defaults: [dipm2, _self_]

_target_: speckle_runner.settings.solvers.DipM3
lam: null  # weight of the decoder output in an iterate, or a schedule as [first,...,last]; default: 0.22 if A has full rank, else 0.12
