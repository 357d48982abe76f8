"""Serves many LoRA adapters on one base model.

The commands and HTTP routes are public. Every Python module here is private.
"""
