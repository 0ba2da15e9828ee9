"""The text summary, figures and HTML report of an identification result."""
