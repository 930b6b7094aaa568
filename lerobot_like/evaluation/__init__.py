"""Evaluating a policy in simulation."""
