# @package _global_
# DnCNN, for the given task.
network: dncnn
steps: 1500            # optimiser steps
batch: 4               # crops per step
crop: 64               # side length of a crop, in pixels
learning_rate: 1.0e-3  # constant for half the steps, then decayed to zero
