"""Benchmarks of the adaptation analysis against SciPy and lme4."""
