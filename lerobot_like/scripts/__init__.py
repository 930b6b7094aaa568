"""The commands: flags in, one call out. `lerobot-like VERB` and `python -m lerobot_like.scripts.VERB` are the same."""
