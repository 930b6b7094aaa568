"""A policy server that speaks openpi's WebSocket protocol, and its client. Only `checkpoint.py` imports torch."""
