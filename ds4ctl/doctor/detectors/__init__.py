"""Detectors count what the rows of `doctor/rules` put into words."""
