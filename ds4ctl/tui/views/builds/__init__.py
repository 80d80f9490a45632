"""The Builds tab."""
