"""How well `inspect` finds planted faults, and how it scales."""
