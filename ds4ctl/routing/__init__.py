"""Which node is warmest for a request, and the gateway that acts on it."""
