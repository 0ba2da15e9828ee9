"""Input validation, and conversion of adaptation trials to exposure statistics and response counts."""
