"""Runs a file of requests."""

from lorabay.client.batch.job import Job
from lorabay.client.batch.server import Server

__all__ = ["Job", "Server"]
