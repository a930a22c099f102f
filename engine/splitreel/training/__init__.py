"""Upcycles dense models into sparse ones, and trains them."""
