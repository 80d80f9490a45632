"""One ds4-server as files and a process: its command line, its saved state and the checks before a start."""
