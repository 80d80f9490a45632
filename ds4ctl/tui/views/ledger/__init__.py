"""The Requests and Events tabs, which both list the ledger."""
