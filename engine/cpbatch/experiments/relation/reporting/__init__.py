"""The text summary and HTML report of a relation result."""
