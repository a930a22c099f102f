"""Jobs: their rows, their files and their order."""
