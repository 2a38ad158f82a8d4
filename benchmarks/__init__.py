"""Benchmarks. Run `python -m benchmarks --help` in the checkout."""
