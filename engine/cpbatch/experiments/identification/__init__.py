"""The identification experiment, in which listeners label single stimuli from a continuum."""
