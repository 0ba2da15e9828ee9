"""Experiment-independent scheduling, execution and persistence of chunks of listeners."""
