"""Finds LoRA files, and reads them as changes to a checkpoint's tensors."""
