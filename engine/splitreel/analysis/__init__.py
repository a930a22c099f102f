"""Measures and pictures of what a model's routers do."""
