"""Tables, figures and the HTML report, built from the records of an output directory.

Import from the modules: they load pandas, which would delay `--help`.
"""
