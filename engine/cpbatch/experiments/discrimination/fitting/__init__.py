"""Maximum-likelihood fitting of the paper's peak models."""
