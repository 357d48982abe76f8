"""Fetches and preprocesses images, and describes the vision towers that encode them."""
