"""Flow matching (Lipman et al., 2023) on chunks of actions, as in pi0 (Black et al., 2024)."""
