"""The server's log format, from bytes to typed records."""
