"""The text summary, HTML report and figures of an adaptation result."""
