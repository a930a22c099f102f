"""LingBot-Video."""
