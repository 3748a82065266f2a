"""Many jobs as one: fan-out with a callback, scatter and gather, and batches."""
