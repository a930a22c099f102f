"""Wan 2.1 and 2.2, and the SplitMoE checkpoints that are made from them."""
