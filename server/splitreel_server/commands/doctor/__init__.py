"""`splitreel doctor`: whether this machine can serve, and what to change if not."""
