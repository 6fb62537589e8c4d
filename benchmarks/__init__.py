"""Benchmarks. `python -m benchmarks` runs all, and `python -m benchmarks plates` one group."""
