"""Reads the tokenizer, chat templates and generation config that the router needs."""
