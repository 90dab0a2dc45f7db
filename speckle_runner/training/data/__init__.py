"""Training files, and the simulation of training examples from them."""
