# The classical estimate: invert A, which must have full column rank, and take the root mean square.
_target_: speckle_runner.settings.solvers.Rms
