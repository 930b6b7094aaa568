"""Checkpoints that come from LeRobot, or go to it. Nothing here imports LeRobot."""
