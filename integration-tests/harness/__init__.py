"""Starts real servers, makes models and adapters, and computes PEFT's answers. See README.md."""
