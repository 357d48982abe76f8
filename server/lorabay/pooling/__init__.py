"""Reads how a model or an adapter embeds, classifies or reranks."""
