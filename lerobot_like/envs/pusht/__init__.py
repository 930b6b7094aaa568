"""gym-pusht: a circular agent has to push a T-shaped block onto a target."""
