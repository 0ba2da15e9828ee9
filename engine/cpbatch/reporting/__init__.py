"""Text summaries, the HTML report and figure files."""
