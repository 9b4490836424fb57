"""Experiment trackers, which get a copy of what a run logs."""
