"""Milepost sends each LLM request to the server that has already read the most of it."""
