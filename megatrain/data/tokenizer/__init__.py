"""Training, loading and identifying tokenizers."""
