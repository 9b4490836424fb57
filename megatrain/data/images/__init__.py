"""Images in records: where they stand in the text, their pixels, and what a model takes of them."""
