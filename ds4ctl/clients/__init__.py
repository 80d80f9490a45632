"""The coding agents that `ds4ctl launch` connects to a node."""
