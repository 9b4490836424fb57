"""The order of the records, and the two ways of making batches of them."""
