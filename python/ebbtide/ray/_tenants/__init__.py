"""Pipelines on subclusters of their own, and the benchmark of how well they are kept apart."""
