# Block coordinate descent on the hierarchical Gamma model of log u. No training.
defaults: [bcd, _self_]

_target_: speckle_runner.settings.solvers.BcdLog
