"""Turns noise into latents: the samplers, the presets, the step cache and the resume state."""
