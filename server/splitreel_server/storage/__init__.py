"""Keeps jobs on disk: their rows in the job database, and their files in the data folder."""
