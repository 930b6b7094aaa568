"""gym-pusht: a round pusher has to slide a T-shaped block onto a target."""
