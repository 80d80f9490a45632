"""The server's process: how it is launched, recorded, supervised and found to hang."""
