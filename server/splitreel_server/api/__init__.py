"""Serves the HTTP interface: the OpenAI Videos API, and our additions to it."""
