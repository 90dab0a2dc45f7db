# For interferometry: remove the local fringes, then despeckle a pair or link the phases of a stack.
defaults: [learned, _self_]

_target_: speckle_runner.settings.insar.Fringe
