"""The index of the cache directory and the ledger of what happened to it."""
