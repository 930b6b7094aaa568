"""Reading LeRobot's checkpoints, and exporting to its format. Nothing here imports LeRobot."""
