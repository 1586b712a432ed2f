"""What `serve` runs behind the hooks."""
