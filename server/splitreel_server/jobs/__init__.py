"""Accepts jobs, queues them, gives them to workers and announces their ends. Files are reached through storage/."""
