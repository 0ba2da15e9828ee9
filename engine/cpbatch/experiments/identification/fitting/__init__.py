"""Kernels for the posterior of a labelling curve: mode, credible intervals and draws."""
