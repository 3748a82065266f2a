"""Moving messages: over from a stock Dramatiq deployment, or from one of our queues to another."""
