"""The commands' flags, and how presets, files and checkpoints become one config. Nothing here imports torch."""
