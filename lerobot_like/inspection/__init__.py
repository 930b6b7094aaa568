"""What `inspect` does: reading all of a dataset, finding its bad episodes, and showing them in a page."""
