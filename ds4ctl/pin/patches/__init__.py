"""Patches that are carried on top of the pin: reading them, storing them and applying them."""
