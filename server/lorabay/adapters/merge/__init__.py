"""Merging: `arithmetic` on LoRA factors, for adapters that are `loaded` or in `directories`."""
