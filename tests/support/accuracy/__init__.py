"""Seeded traffic with known causes of slow turns, and how often the findings name them."""
