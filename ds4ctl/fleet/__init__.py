"""Other nodes, and which of them is warmest for a request."""
