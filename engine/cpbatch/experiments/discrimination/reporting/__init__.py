"""The summary, HTML report and figures of a discrimination analysis."""
