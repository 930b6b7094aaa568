"""A training run. Start reading at trainer.py."""
