"""Findings: what made turns slow, what that cost, and what to change."""
