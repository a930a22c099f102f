"""Choosing a device, and measuring the host's memory."""
