"""Meta-World (Yu et al., 2019): 50 tabletop tasks for one Sawyer arm."""
