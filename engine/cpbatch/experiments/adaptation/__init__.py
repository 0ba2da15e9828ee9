"""Adaptation to a talker's voice onset time (VOT), after Chodroff, Golden & Wilson."""
