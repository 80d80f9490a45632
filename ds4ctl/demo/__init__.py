"""The simulated server and its traffic."""
