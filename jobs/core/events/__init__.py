"""Events, topics and filters, as values."""
