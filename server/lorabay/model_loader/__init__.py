"""Fetches a base model's files, and reads its config and weights."""
