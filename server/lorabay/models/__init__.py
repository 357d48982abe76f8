"""Base models: native families over shared layers, and any other through transformers."""
