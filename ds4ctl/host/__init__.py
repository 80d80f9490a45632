"""Readings of memory, disk and GPU."""
