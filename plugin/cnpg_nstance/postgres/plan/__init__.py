"""Pure planning: a snapshot of one Cluster goes in, actions with reasons come out."""
