"""Starts the server, restarts it, and notices when it hangs."""
