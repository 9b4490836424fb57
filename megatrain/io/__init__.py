"""Storage, for data and checkpoints alike, and importing a user's file."""
