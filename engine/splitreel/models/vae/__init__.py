"""Wan's VAE, which LingBot-Video uses too."""
