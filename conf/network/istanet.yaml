# @package _global_
# ISTANet-M², for the given task.
network: istanet
steps: 2000            # optimiser steps
batch: 4               # crops per step
crop: 32               # side length of a crop, in pixels
learning_rate: 5.0e-4  # constant for half the steps, then decayed to zero
