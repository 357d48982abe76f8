"""Converts a saved adapter into patches for the base model's target modules."""
