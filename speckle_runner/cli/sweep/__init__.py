"""Grid sweeps and Optuna searches: planning, launching and resuming their jobs."""
