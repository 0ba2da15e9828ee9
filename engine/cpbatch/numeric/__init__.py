"""Experiment-independent numerical routines."""
