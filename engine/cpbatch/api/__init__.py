"""The public functions shared by all experiments."""
