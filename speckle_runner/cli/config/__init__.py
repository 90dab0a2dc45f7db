"""Command-line parsing and config composition with Hydra."""
