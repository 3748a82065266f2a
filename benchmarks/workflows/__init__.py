"""Durable workflows on PostgreSQL: `python -m benchmarks.workflows`."""
