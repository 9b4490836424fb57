"""The way from the user's files to batches of rows."""
