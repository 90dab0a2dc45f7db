# @package _global_
# The network of the solvers learned, auto, vamp and em. It takes no task.
network: despeckler
steps: 26000           # optimiser steps
batch: null            # crops per step; default: 12 on a CPU, and up to 20 times as many on a GPU
crop: 96               # side length of a crop, in pixels
learning_rate: 5.0e-4  # constant for half the steps, then decayed to zero
