"""Transforms that convert a source table to one row per trial, with a listener column."""
