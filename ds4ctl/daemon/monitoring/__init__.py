"""Readings, findings, alerts and metrics."""
