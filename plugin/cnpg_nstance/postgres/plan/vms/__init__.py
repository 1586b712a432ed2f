"""Decisions about VMs: which to buy, what each is for, and how it comes and goes."""
