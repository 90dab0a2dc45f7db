"""Training of the despeckler, the noise estimator and the paper's baselines."""
