"""Context, tensor, expert and pipeline splits of a `transformers` model."""
