"""Benchmarks of the peak search against reference optimisers."""
