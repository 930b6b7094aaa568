"""Faster replacements for torch's slow CPU kernels. On other devices and under torch.compile, torch's own are used.

They round differently from torch's and draw other dropout masks, so adding or removing one changes a run's results.
"""
