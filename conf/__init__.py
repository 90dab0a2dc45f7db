"""The Hydra configuration files, installed as `speckle_runner.conf`."""
