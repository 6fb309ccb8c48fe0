"""Timing loaders and their workers under `ebbtide run`, whatever their framework."""
