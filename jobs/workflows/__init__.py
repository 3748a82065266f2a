"""Many jobs as one: durable workflows, fan-out with a callback, scatter and gather, and batches."""
