"""Reads an adapter's files as its trainer saved them. No base model is needed."""
