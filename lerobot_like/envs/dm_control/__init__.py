"""The DeepMind Control Suite (Tassa et al., 2018), from state."""
