"""Which rows each training step reads, and how their images are augmented."""
