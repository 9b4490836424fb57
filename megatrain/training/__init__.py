"""The training loop: taking batches, evaluating, reporting and saving."""
