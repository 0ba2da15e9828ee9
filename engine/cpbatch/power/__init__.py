"""Cohort simulation, and simulation-based power analysis for the numbers of trials and listeners."""
