"""What another budget or policy would have prefilled."""
