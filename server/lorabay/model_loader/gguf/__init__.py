"""Presents a GGUF file as a checkpoint in transformers' form, which the usual loader then reads."""
