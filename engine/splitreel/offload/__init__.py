"""The expert cache: it streams the weights that do not fit on the device, ahead of their use."""
