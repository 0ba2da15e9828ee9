"""Heuristics that detect columns whose contents do not match their names."""
