"""What a task is, and how one global batch becomes one update of its model."""
