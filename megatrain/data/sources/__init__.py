"""Finding the files behind a source, and fetching their bytes."""
