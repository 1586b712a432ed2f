"""The decisions of the Cluster API mode. Nothing here does I/O."""
