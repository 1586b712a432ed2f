"""The embedded Nstance shard."""
