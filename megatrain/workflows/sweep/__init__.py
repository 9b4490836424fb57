"""A grid of runs of one stage, and what their results say."""
