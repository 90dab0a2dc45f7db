"""Readers and writers of polarimetric covariance matrices.

This package exports nothing: `settings.polsar` imports its `polsarpro` module at start-up, and
must not load the other formats.
"""
