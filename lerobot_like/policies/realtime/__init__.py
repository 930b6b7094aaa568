"""Fitting a new chunk to the actions that a robot executes while it is computed. Only `guidance` imports torch."""
