"""Measures and draws what a model's routers do."""
