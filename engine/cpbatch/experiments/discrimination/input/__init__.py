"""Conversion of a table of trials or counts to the clean table."""
