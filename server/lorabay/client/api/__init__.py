"""Exports the Python API."""

from lorabay.client.api.client import Client
from lorabay.client.api.llm import LLM
from lorabay.client.api.outputs import Classification, Embedding, Output
from lorabay.utils.errors import UserError as Error

__all__ = ["LLM", "Classification", "Client", "Embedding", "Error", "Output"]
