"""Linear algebra, optimisation and filters that are independent of any imaging model.

Import from the modules. Nothing is exported here, so that `hermitian_layout` can be used without
importing PyTorch.
"""
