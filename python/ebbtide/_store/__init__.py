"""What a user calls: connecting, the queue and the shared list."""
