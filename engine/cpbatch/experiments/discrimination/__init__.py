"""Discrimination peaks (Boersma & Chládková 2010)."""
