"""Talks to a server on behalf of the Python API and the commands."""
