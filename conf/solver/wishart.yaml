# For covariance matrices: despeckle the power, and guided-filter the normalised covariance.
defaults: [learned, _self_]

_target_: speckle_runner.settings.polsar.Wishart
