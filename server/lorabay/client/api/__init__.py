"""Exports the Python API."""

from lorabay.client.api.client import Client
from lorabay.client.api.llm import LLM
from lorabay.client.api.merging import MergedAdapters
from lorabay.client.api.outputs import (
    Classification,
    Delta,
    Embedding,
    Output,
    Usage,
)
from lorabay.client.api.stream import Stream
from lorabay.utils.errors import UserError as Error

__all__ = [
    "LLM",
    "Classification",
    "Client",
    "Delta",
    "Embedding",
    "Error",
    "MergedAdapters",
    "Output",
    "Stream",
    "Usage",
]
