"""`compare`: which of several runs or evaluations is better, and whether the data can tell."""
