# @package _global_
# A smaller despeckler for solver.weights, distilled from the bundled one. It takes no task.
network: small
teacher: default       # despeckler to distil: a weights file, or `default` for the bundled one
steps: 16000           # optimiser steps
batch: null            # crops per step; default: 12 on a CPU, and up to 20 times as many on a GPU
crop: 96               # side length of a crop, in pixels
learning_rate: 1.5e-3  # constant for half the steps, then decayed to zero
