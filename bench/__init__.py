"""Benchmarks of this repository. Each runs as `python -m bench.NAME` from its root."""
