# Expectation maximisation with a despeckler as the prior, for any A that can be stored.
defaults: [auto, _self_]

_target_: speckle_runner.settings.solvers.Em
