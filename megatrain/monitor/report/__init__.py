"""The curves of runs as one HTML page."""
