# @package _global_
# The network that estimates maps of the looks, the correlation and the noise floor. It takes no task.
network: estimator
steps: 27000           # optimiser steps
batch: null            # crops per step; default: 8 on a CPU, and up to 20 times as many on a GPU
crop: 128              # side length of a crop, in pixels
learning_rate: 1.0e-3  # constant for half the steps, then decayed to zero
