"""Spreading simulators over a rank's cores, for recording and evaluation."""
