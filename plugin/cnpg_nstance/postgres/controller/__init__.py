"""The I/O around the planner: it reads a Cluster's objects, and carries out the plan."""
