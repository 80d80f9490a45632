"""Which checkpoints go, and the only code that deletes them."""
