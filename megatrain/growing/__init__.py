"""Making a larger model that computes what its source does."""
