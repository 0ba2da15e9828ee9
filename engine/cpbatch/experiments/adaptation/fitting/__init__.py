"""Maximum-likelihood fitting and profile intervals for the adaptation models."""
