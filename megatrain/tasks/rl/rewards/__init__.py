"""What scores a completion: functions, reward models and weighted sums of them."""
