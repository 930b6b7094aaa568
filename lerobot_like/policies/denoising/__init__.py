"""What Diffusion and flow matching share: both turn noise into a chunk of actions, given the observations."""
