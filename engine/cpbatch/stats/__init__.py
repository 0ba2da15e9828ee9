"""Statistical methods and stimulus-continuum utilities shared by the experiments."""
