"""Building models, and their fast forward pass."""
