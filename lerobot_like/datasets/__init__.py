"""Reading and writing datasets, and drawing training samples from them. Nothing here depends on a policy."""
