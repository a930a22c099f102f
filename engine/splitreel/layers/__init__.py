"""The layers that every family builds on. They hold no state, and do not know where they run."""
