"""Grain: its batches, the pickle that starts its workers, and their threads."""
