"""Writing and converting datasets."""
