# Search the swept keys with Optuna. Set any of these as hydra.sweeper.KEY=VALUE.
defaults:
  - sampler: tpe

n_trials: 20     # number of trials; a larger value with the same output= continues the search
n_jobs: 1        # trials that are proposed per batch, for a launcher to run in parallel
metric: psnr     # the column of metrics.csv whose mean is the objective
direction: null  # maximize or minimize; psnr and ssim are maximised
params: null     # the swept keys, in the format of an experiment's YAML
