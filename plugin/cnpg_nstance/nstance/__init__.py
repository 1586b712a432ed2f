"""The client side of Nstance shards."""
