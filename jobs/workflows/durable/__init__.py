"""Durable workflows: a function is replayed against its run's record whenever something it waits for has happened."""
