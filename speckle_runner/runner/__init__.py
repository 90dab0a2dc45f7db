"""Planning and execution of a job: tiling, the solver loop, metrics and recording.

The runner handles every task and format through `tasks.scene.Scene`. This package exports no
names, because `runner.plan` must be importable without PyTorch.
"""
