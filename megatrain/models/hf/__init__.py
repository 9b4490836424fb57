"""What is particular to `transformers`."""
