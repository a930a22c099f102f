"""The model families, each in a folder of its own. `registry.py` lists them."""
