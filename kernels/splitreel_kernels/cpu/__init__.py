"""What a CPU needs: its features, and the routines that are faster on it."""
