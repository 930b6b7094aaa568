"""A self-contained HTML report on one or more runs. It needs no network, no JavaScript and no torch."""
