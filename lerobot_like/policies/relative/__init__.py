"""Relative actions: a chunk is learned as offsets from the state at which it is predicted."""
