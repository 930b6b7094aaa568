"""One HTML page for one run or several. It needs no network, no script and no torch."""
