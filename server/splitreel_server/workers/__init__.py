"""Runs the model in worker processes, on this machine or on Ray, and defines the messages that they exchange."""
