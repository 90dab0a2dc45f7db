"""The commands. No other layer imports Hydra, and `--help` must not import PyTorch."""
