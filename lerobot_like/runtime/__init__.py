"""Processes: starting them, watching them, and stopping them together."""
