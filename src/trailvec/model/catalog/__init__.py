"""Align a user's catalogue with a model's items, and infer vectors for the items that have no events."""
