"""P8: unmodified loaders and pools, while their keeper is stopped, killed and restarted."""
