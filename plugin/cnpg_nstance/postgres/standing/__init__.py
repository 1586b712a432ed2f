"""Where a Cluster stands, read from its objects alone. `status`, `wait` and the Settled condition share it."""
