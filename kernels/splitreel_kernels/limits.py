"""Limits how much of a hidden activation exists at once. Chunks change rounding, so only shapes may decide them."""

GPU_CHUNK = 2**29  # elements
# A CPU's tile is small enough for malloc to reuse, and tall enough that MKL spends little on packing the weights.
CPU_TILE_ROWS, CPU_TILE_ELEMENTS = 4096, 2**22
ATTENTION_BLOCK = 128  # The tokens in one block of queries or keys in sparse attention.
