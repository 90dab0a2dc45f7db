"""The solvers, in one subpackage per data model and one module per algorithm.

`registry.solve` dispatches from a solver's settings to its implementation. Nothing is exported
here, so that importing one solver does not import them all.
"""
