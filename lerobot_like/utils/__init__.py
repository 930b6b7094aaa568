"""General helpers that do not depend on robots or training."""
