"""From presets, files, checkpoints and flags to one config. Nothing here imports torch."""
