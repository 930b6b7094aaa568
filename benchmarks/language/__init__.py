"""Language conditioning, with the real all-MiniLM-L6-v2."""
