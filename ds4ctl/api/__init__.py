"""The typed documents that cross packages and processes. They are decoded once, at the edge."""
