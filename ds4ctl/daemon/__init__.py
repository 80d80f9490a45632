"""The daemon that looks after one ds4-server."""
