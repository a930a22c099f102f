"""Finding LoRA files, and reading them as changes to a checkpoint's tensors."""
