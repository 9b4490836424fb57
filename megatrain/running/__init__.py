"""A run from start to end: where it starts, its set-up, and its result."""
