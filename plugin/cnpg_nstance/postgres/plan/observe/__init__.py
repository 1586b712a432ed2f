"""From a snapshot to a view: what is true of a Cluster, before anything is decided."""
