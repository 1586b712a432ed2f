"""Pods that wait for a VM, and the claims that they need."""
