"""`sweep`: a grid of settings, trained as separate runs and then compared."""
