"""Prompts: their tokens, how a request is rendered, and where two of them part."""
