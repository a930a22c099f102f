"""Sizes and plans, from the configuration alone. Nothing here needs torch or a GPU."""
