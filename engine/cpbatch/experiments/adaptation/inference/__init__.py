"""Cohort-level inference: condition contrasts, mixed-effects regressions and the median listener."""
