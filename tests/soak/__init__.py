"""Real processes that are killed, stopped and forked at random. See docs/testing.md."""
