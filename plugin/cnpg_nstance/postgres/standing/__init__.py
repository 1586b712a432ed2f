"""Where a Cluster stands, by its objects alone. `status`, `wait` and the Settled condition share it."""
