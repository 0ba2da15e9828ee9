"""Group-level analyses of a discrimination experiment: latent classes, pooled curves and comparisons."""
