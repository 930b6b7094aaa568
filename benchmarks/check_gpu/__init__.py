"""`make check-gpu`: everything to run first on a GPU host, with no network, within a time limit."""
