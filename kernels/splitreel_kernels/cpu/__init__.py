"""Detects a CPU's features, and holds the routines that only a CPU uses."""
