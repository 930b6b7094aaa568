"""What stands between a robot and a policy's network: the raw inputs, and their checks."""
