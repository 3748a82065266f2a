"""What may be forgotten: leases, limits, heartbeats and the state of guards. A plain job needs none of it."""
