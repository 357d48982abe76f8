"""Holds packed adapters in the adapter pool, in host memory or on disk."""
