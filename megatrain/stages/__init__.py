"""What each training stage trains on, and its loss."""
