"""The checkout: clone, fetch, guard rails, move to the pin."""
