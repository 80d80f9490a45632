"""One package for each tab. Requests and Events share `ledger`."""
