"""Fitting a policy to its data: how the data is opened for it, and what would otherwise go wrong in silence."""
