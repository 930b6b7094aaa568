"""Scoring a policy that a server runs, for `eval --policy.url`."""
