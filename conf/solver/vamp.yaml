# Vector approximate message passing with a despeckler, for an A that mixes all pixels.
defaults: [auto, _self_]

_target_: speckle_runner.settings.solvers.Vamp
