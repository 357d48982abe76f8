"""Reads an adapter's files as its trainer saved them. No base model's weights are needed.

`base` defines the interface of a file format, and `registry` lists the formats. Those two,
`contents`, `other_files` and `export` are used by the client, so they must not import torch.
"""
