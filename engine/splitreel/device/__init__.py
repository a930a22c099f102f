"""Chooses a device, and measures the host's memory."""
