"""The same work in LeRobot and here, side by side: `make benchmark`."""
