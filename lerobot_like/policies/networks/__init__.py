"""Networks that several policies can share. They take sizes, never a policy's config.

A submodule's attribute name is part of its tensors' names in every checkpoint, so it cannot be changed.
"""
