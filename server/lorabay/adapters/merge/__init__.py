"""Merging: `arithmetic` on LoRA factors, for adapters that are `held` or in `folders`."""
