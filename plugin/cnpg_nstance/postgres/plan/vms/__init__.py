"""Decisions about VMs: which to create, what each is for, and how it comes and goes."""
