"""What the commands compute. `cli/` has their flags, and prints the results."""
