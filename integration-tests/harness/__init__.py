"""Starts real servers, makes models and adapters, and computes PEFT's outputs. See README.md."""
