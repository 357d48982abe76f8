"""Compares adapters on a file of examples, for `lorabay adapters eval`."""

from lorabay.client.evaluation.report import evaluate

__all__ = ["evaluate"]
