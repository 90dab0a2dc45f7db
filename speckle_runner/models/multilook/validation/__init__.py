"""Goodness-of-fit tests of multilook estimates, and detection of model mismatch."""

# No re-exports: `reduction` imports `sign_test`, and the other modules import `reduction`.
