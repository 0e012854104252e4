"""Benchmarks. Start with `python -m bench`."""
