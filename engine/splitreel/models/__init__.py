"""The networks, as plain maths under their checkpoints' keys."""
