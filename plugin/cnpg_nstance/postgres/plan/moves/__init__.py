"""Decisions about instances: which must move, what holds them, and each one's next step."""
