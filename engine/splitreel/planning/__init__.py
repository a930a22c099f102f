"""Sizes a model and plans its memory from the configuration alone. Nothing here needs torch or a GPU."""
