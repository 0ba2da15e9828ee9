"""Significance tests, boundaries and confidence intervals for each series."""
