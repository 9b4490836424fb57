"""The loop that joins a task to an engine."""
