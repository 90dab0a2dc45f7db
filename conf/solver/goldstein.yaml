# Goldstein's spectral filter of an interferogram, as a baseline.
_target_: speckle_runner.settings.insar.Goldstein
alpha: 1.0  # exponent of the smoothed spectrum; larger values filter more
patch: 32   # side length of a patch, in pixels: 8, 16 or 32
