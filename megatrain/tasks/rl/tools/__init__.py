"""Episodes in which the model calls the user's functions."""
