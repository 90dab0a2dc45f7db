"""Benchmarks, and reproductions of the paper and the poster. `scripts/` calls each `main`."""
