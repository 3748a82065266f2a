"""Held jobs on PostgreSQL: `python -m benchmarks.held`."""
