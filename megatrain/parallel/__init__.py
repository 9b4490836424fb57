"""Context, tensor and pipeline splits of a `transformers` model."""
