"""Conversion of identification input to the clean table of label counts."""
