"""One record of each request, from the server's log and the proxy's journal."""
