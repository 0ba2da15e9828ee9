"""Model equations that are not specific to one experiment."""
