"""Comparison of listeners' discrimination with the prediction from their labelling."""
