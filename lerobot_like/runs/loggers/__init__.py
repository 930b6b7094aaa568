"""Where a run's metrics go. Each logger is one file."""
