"""From a pin to a verified build that serves, or back to the one before."""
