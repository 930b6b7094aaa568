"""What every policy needs."""
