"""A CloudNativePG plugin that gives every PostgreSQL instance its own Nstance VM.

No module is a public API: see docs/compatibility.md for what is.
"""

__version__ = "0.1.0"
