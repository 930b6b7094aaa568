"""LeRobot's and accelerate's settings, translated to our flags."""
