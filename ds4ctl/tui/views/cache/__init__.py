"""The Cache tab."""
