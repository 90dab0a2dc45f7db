"""Built-in test images (`builtin`) and checksummed downloads of public data sets (`download`).

Import from the modules. Nothing is exported here, so that `--help` does not load image libraries.
"""
