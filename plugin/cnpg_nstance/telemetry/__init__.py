"""Logs and metrics, which every layer may write to."""
