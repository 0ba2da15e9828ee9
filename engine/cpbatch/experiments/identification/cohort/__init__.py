"""Group-level statistics of the identification analysis."""
