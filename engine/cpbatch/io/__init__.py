"""Experiment-independent conversion of input files and tables to a clean table, with counts of excluded rows."""
